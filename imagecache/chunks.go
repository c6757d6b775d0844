package imagecache

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/imagecache/bounded"
	"agentenv/internal/bucket"
	"agentenv/internal/localrpc"
)

const (
	// A miss that follows chunksBehind cached chunks is taken for a sequential read, and chunksAhead more are then fetched.
	chunksBehind, chunksAhead = 2, 4
	bucketRetryDelay          = 250 * time.Millisecond
)

var (
	errNoBucket  = localrpc.Outage("this data is in a bucket, and the settings have no [s3]")
	errNotCached = errors.New("a chunk is not in the cache")
)

// chunkReader reads the bucket's files. Their chunks are cached like spans, within the same limit.
type chunkReader struct {
	cached     *bounded.Folder
	settings   *settings
	background *background

	fetching singleflight.Group
	fetched  atomic.Int64 // compressed bytes

	mu sync.Mutex
	// recent is a ring of the last chunks fetched, which keeps reads working when the disk has no room for them.
	recent [maxRecent]recentChunk
	next   int
}

type recentChunk struct {
	bucket.File
	content []byte
}

func chunkFile(chunk bucket.File) string { return spansDir + "/" + hashOf("/bucket", chunk.Hash.Key()) }

func (c *chunkReader) read(ctx context.Context, r bucket.Read, p []byte) error {
	missed := false
	err := r.File.ReadAt(p, r.Offset, func(chunk bucket.File, p []byte, off int64) error {
		if c.readCached(chunk, p, off) == nil {
			c.cached.Touch(chunkFile(chunk), off, int64(len(p)), false)
			return nil
		}
		missed = true
		content, err := c.await(ctx, chunk, r.Patience)
		if err != nil {
			return err
		}
		copy(p, content[off:])
		return nil
	})
	if missed && err == nil && r.Patience == bucket.Wait {
		c.fetchAhead(r.File, r.Offset)
	}
	return err
}

func (c *chunkReader) readCached(chunk bucket.File, p []byte, off int64) error {
	name := chunkFile(chunk)
	if !c.cached.Has(name) {
		return errNotCached
	}
	err := readSpan(c.cached, name, int(chunk.Size), p, int(off))
	if err != nil {
		_ = c.cached.Remove(name) // it is fetched again
	}
	return err
}

// fetchAhead starts to fetch the chunks after a miss at off, if the read looks sequential.
func (c *chunkReader) fetchAhead(f bucket.File, off int64) {
	for step := int64(-chunksBehind); step <= chunksAhead; step++ {
		at := off + step*bucket.ChunkSize
		if at < 0 || at >= f.Size {
			return
		}
		chunk, err := f.Chunk(at, c.readCached)
		if err != nil {
			return
		}
		if c.cached.Has(chunkFile(chunk)) {
			continue
		}
		if step < 0 {
			return
		}
		c.background.Go(func() { _, _ = c.await(c.background.ctx, chunk, bucket.Try) })
	}
}

// await returns the content of a chunk that is not on disk. Concurrent readers share one fetch.
func (c *chunkReader) await(ctx context.Context, chunk bucket.File, patience bucket.Patience) ([]byte, error) {
	c.mu.Lock()
	recent := c.recent
	c.mu.Unlock()
	for _, r := range recent {
		if r.File == chunk {
			return r.content, nil
		}
	}
	began := time.Now()
	for {
		b := c.settings.bucket()
		if b == nil {
			return nil, errNoBucket
		}
		if patience == bucket.CachedOnly {
			return nil, errNotCached
		}
		select {
		case r := <-c.fetching.DoChan(chunkFile(chunk), func() (any, error) { return c.fetch(b, chunk) }):
			if patience != bucket.Wait || !errors.Is(r.Err, localrpc.ErrOutage) || time.Since(began) > c.settings.bucketOutage() {
				return r.Val.([]byte), r.Err
			}
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		time.Sleep(bucketRetryDelay)
	}
}

func (c *chunkReader) fetch(b *bucket.Bucket, chunk bucket.File) ([]byte, error) {
	content, sent, err := b.Fetch(c.background.ctx, chunk)
	if err != nil {
		return nil, err
	}
	c.fetched.Add(int64(sent))
	_ = putSpan(c.cached, chunkFile(chunk), content) // if this fails, readers still get it from memory
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recent[c.next%maxRecent] = recentChunk{chunk, content}
	c.next++
	return content, nil
}
