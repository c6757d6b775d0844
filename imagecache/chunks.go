package imagecache

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/internal/bucket"
	"agentenv/internal/localrpc"
)

// chunksAhead is how many follow a miss that looks like part of a sequential read.
const chunksAhead = 4

var (
	errNoBucket  = localrpc.Outage("this data is in a bucket, and the settings have no [s3]")
	errNotCached = errors.New("a chunk is not in the cache")
)

// chunks is the state of reading the bucket's files. Their chunks are cached like spans, within the same limit.
type chunks struct {
	source  atomic.Pointer[chunkSource]
	flights singleflight.Group
	fetched atomic.Int64

	// landed keeps reads working when the disk has no room.
	mu     sync.Mutex
	landed [maxLanded]landedChunk
	next   int
}

type chunkSource struct {
	*bucket.Bucket
	outage time.Duration
}

type landedChunk struct {
	bucket.File
	content []byte
}

// bucket returns nil if there is none.
func (c *Cache) bucket() *bucket.Bucket {
	if source := c.chunks.source.Load(); source != nil {
		return source.Bucket
	}
	return nil
}

func chunkFile(chunk bucket.File) string { return spansDir + "/" + hashOf("/bucket", chunk.Hash.Key()) }

// ReadFile fills p from a file of the bucket.
func (c *Cache) ReadFile(ctx context.Context, r bucket.Read, p []byte) error {
	missed := false
	err := r.File.ReadAt(p, r.Offset, func(chunk bucket.File, p []byte, off int64) error {
		if c.readCachedChunk(chunk, p, off) == nil {
			c.cached.Touch(chunkFile(chunk), off, int64(len(p)), false)
			return nil
		}
		missed = true
		content, err := c.awaitChunk(ctx, chunk, r.Patience)
		if err == nil {
			copy(p, content[off:])
		}
		return err
	})
	if missed && err == nil && r.Patience == bucket.Wait {
		c.fetchAhead(r.File, r.Offset)
	}
	return err
}

func (c *Cache) readCachedChunk(chunk bucket.File, p []byte, off int64) error {
	name := chunkFile(chunk)
	if !c.cached.Has(name) {
		return errNotCached
	}
	err := c.readSpan(name, int(chunk.Size), p, int(off))
	if err != nil {
		_ = c.cached.Remove(name) // it is fetched again
	}
	return err
}

// fetchAhead goes on past a miss at off, if the two chunks before that have been read.
func (c *Cache) fetchAhead(f bucket.File, off int64) {
	for step := int64(-2); step <= chunksAhead; step++ {
		at := off + step*bucket.ChunkSize
		if at < 0 || at >= f.Size {
			return
		}
		chunk, err := f.Chunk(at, c.readCachedChunk)
		if cached := c.cached.Has(chunkFile(chunk)); err != nil || step < 0 && !cached {
			return
		} else if !cached {
			c.work.Go(func() { _, _ = c.awaitChunk(c.life, chunk, bucket.Try) })
		}
	}
}

func (c *Cache) awaitChunk(ctx context.Context, chunk bucket.File, patience bucket.Patience) ([]byte, error) {
	c.chunks.mu.Lock()
	recent := c.chunks.landed
	c.chunks.mu.Unlock()
	for _, landed := range recent {
		if landed.File == chunk {
			return landed.content, nil
		}
	}
	for began := time.Now(); ; time.Sleep(250 * time.Millisecond) {
		source := c.chunks.source.Load()
		if c.bucket() == nil {
			return nil, errNoBucket
		} else if patience == bucket.CachedOnly {
			return nil, errNotCached
		}
		select {
		case r := <-c.chunks.flights.DoChan(chunkFile(chunk), func() (any, error) { return c.fetchChunk(source.Bucket, chunk) }):
			if patience != bucket.Wait || !errors.Is(r.Err, localrpc.ErrOutage) || time.Since(began) > source.outage {
				return r.Val.([]byte), r.Err
			}
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *Cache) fetchChunk(b *bucket.Bucket, chunk bucket.File) ([]byte, error) {
	content, sent, err := b.Fetch(c.life, chunk)
	if err != nil {
		return nil, err
	}
	c.chunks.fetched.Add(int64(sent))
	_ = c.putSpan(chunkFile(chunk), content) // its readers get it from memory
	c.chunks.mu.Lock()
	defer c.chunks.mu.Unlock()
	c.chunks.landed[c.chunks.next%maxLanded], c.chunks.next = landedChunk{chunk, content}, c.chunks.next+1
	return content, nil
}
