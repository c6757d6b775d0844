package imagecache

import (
	"context"
	"fmt"
	"sort"
	"sync"
	"time"
)

// maxGap is the most that is read between two files to get both at once. A tar header is well below it.
const maxGap = 16 << 10

var buffers = sync.Pool{New: func() any { return new([hashedSize]byte) }}

// content is a layer's unpacked bytes.
type content interface {
	size() int64
	readAt(ctx context.Context, p []byte, off int64) error
}

// device is an image that is open for reading.
type device struct {
	extents  []extent
	metadata *blob
	layers   []content
	used     time.Time // guarded by devices.mu
}

func (d *device) check() error {
	end := d.metadata.Size
	for i, e := range d.extents {
		if e.At < end || e.At > maxBlocks*blockSize || e.Layer < 0 || e.Layer >= len(d.layers) ||
			e.Offset < 0 || e.Size <= 0 || e.Size > d.layers[e.Layer].size()-e.Offset {
			return fmt.Errorf("the image's index is damaged: file %d lies outside its layer", i)
		}
		end = e.At + e.Size
	}
	return nil
}

func (d *device) readAt(ctx context.Context, p []byte, off int64) error {
	clear(p)
	if off < d.metadata.Size {
		if err := d.metadata.readAt(ctx, p[:min(int64(len(p)), d.metadata.Size-off)], off); err != nil {
			return err
		}
	}
	for parts := d.clip(off, off+int64(len(p))); len(parts) > 0; {
		// Small files lie close together in their layer, where each would cost a read and a check of its own.
		n := 1
		first := parts[0]
		last := parts[0]
		for ; n < len(parts) && parts[n].Layer == first.Layer; n++ {
			if gap := parts[n].Offset - last.Offset - last.Size; gap < 0 || gap > maxGap {
				break
			}
			last = parts[n]
		}
		run := p[first.At-off:][:first.Size]
		if n > 1 {
			run = make([]byte, last.Offset+last.Size-first.Offset)
		}
		if err := d.layers[first.Layer].readAt(ctx, run, first.Offset); err != nil {
			return err
		}
		for _, e := range parts[:n] {
			copy(p[e.At-off:], run[e.Offset-first.Offset:][:e.Size])
		}
		parts = parts[n:]
	}
	return nil
}

// clip returns the parts of files between two offsets.
func (d *device) clip(from, to int64) (parts []extent) {
	first := sort.Search(len(d.extents), func(i int) bool { return d.extents[i].At+d.extents[i].Size > from })
	for _, e := range d.extents[first:] {
		if e.At >= to {
			break
		}
		at := max(from, e.At)
		parts = append(parts, extent{At: at, Layer: e.Layer, Offset: e.Offset + at - e.At, Size: min(to, e.At+e.Size) - at})
	}
	return parts
}
