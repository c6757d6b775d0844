package imagecache

import (
	"context"
	"fmt"
	"sort"
	"sync"
	"time"

	"agentenv/imagecache/bounded"
)

const (
	// maxOpenWeight bounds the indexes kept in memory, counted in extents, to a few hundred MiB.
	maxOpenWeight = 4 << 20
	deviceWeight  = 1024
	// maxGap is the most that is read between two files to get both at once. A tar header is well below it.
	maxGap = 16 << 10
)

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
	used     time.Time // guarded by Cache.devicesMu
}

func (c *Cache) device(id string) (*device, error) {
	c.devicesMu.Lock()
	d := c.devices[id]
	if d != nil {
		d.used = time.Now()
	}
	c.devicesMu.Unlock()
	if d != nil {
		return d, nil
	}
	opened, err, _ := c.opening.Do(id, func() (any, error) {
		d, err := c.openDevice(c.folderOf(id), id)
		if err == nil {
			c.keepDevice(id, d)
		}
		return d, err
	})
	return opened.(*device), err
}

func (c *Cache) keepDevice(id string, d *device) {
	c.devicesMu.Lock()
	defer c.devicesMu.Unlock()
	for c.devices[id], d.used = d, time.Now(); len(c.devices) > 1; {
		weight, oldest := 0, id
		for other, open := range c.devices {
			if weight += deviceWeight + len(open.extents); open.used.Before(c.devices[oldest].used) {
				oldest = other
			}
		}
		if weight <= maxOpenWeight || oldest == id {
			return
		}
		delete(c.devices, oldest)
	}
}

func (c *Cache) dropDevice(id string) {
	c.devicesMu.Lock()
	defer c.devicesMu.Unlock()
	delete(c.devices, id)
}

func (c *Cache) openDevice(folder *bounded.Folder, id string) (*device, error) {
	d := new(device)
	index, err := readIndex(folder, id)
	if err != nil {
		return nil, err
	}
	if d.metadata, err = openBlob(folder, imageStem(id)); err != nil {
		return nil, err
	}
	if err := readDocument(folder.Path(imageStem(id)+extentsSuffix), &d.extents); err != nil {
		return nil, err
	}
	if index.Image.Origin != "" {
		d.layers, err = c.openRemoteLayers(index)
	}
	for _, key := range index.Layers[len(d.layers):] {
		if err == nil {
			var layer *blob
			if layer, err = openBlob(folder, layerStem(key)); err == nil {
				layer.far = c.ReadFile
			}
			d.layers = append(d.layers, layer)
		}
	}
	if err != nil {
		return nil, err
	}
	return d, d.check()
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

// ReadImage fills p from an image's block device. Padding, and all past the end, reads as zeros.
func (c *Cache) ReadImage(ctx context.Context, id string, p []byte, off int64) error {
	d, err := c.device(id)
	if err != nil {
		return err
	}
	return d.readAt(ctx, p, off)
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
		n, first, last := 1, parts[0], parts[0]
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
