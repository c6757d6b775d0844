package imagecache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"agentenv/internal/localrpc"
)

// pinPercent is the part of the limit that pins may have, which leaves room for templates and for reading other images.
const pinPercent = 60

// Pin is an image that is in the cache whole, and stays there.
type Pin struct {
	Image string `json:"image"`
	// Name is what the operator called it.
	Name   string `json:"name"`
	Origin string `json:"origin"`
	Bytes  int64  `json:"bytes"`
}

// pinned is a pin as stored.
type pinned struct {
	Pin
	// Files has the size of each of its spans, and the tag that it was pinned by.
	Files map[string]int `json:"files"`
}

func (c *Cache) pinsPath() string { return filepath.Join(c.dir, "pins") }

func (c *Cache) readPins() (stored map[string]*pinned, err error) {
	if err = readDocument(c.pinsPath(), &stored); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return stored, err
}

func (c *Cache) loadPins() error {
	stored, err := c.readPins()
	if err != nil {
		return fmt.Errorf("%w; delete the file, and pin the images again", err)
	}
	for _, p := range stored {
		if err := c.pinLocked(p); err != nil {
			slog.Error("a pinned image cannot be read; pull and pin it again", "name", p.Name, "error", err)
		}
	}
	return nil
}

func (c *Cache) pinLocked(p *pinned) error {
	if _, err := c.holdLocked(p.Image); err != nil {
		return err
	}
	c.cached.Hold(slices.Collect(maps.Keys(p.Files))...)
	c.unpinLocked(p.Image)
	c.holds.pins[p.Image] = p
	return nil
}

func (c *Cache) unpinLocked(id string) {
	if p := c.holds.pins[id]; p != nil {
		c.cached.Release(slices.Collect(maps.Keys(p.Files))...)
		c.releaseLocked(id)
		delete(c.holds.pins, id)
	}
}

func (c *Cache) listPins() []Pin {
	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	list := []Pin{}
	for _, p := range c.holds.pins {
		list = append(list, p.Pin)
	}
	slices.SortFunc(list, func(a, b Pin) int { return cmp.Or(strings.Compare(a.Name, b.Name), strings.Compare(a.Image, b.Image)) })
	return list
}

// Pin fetches all of an image, which the caller holds, and keeps it until Unpin. It then needs no registry.
func (c *Cache) Pin(ctx context.Context, pin Pin) (Pin, error) {
	leave, err := c.gates.Enter(ctx, "pin", 1)
	if err != nil {
		return pin, err
	}
	defer leave()
	d, err := c.device(pin.Image)
	if err != nil {
		return pin, err
	}
	index, err := readIndex(c.folderOf(pin.Image), pin.Image)
	if err != nil {
		return pin, err
	}
	if pin.Origin = index.Image.Origin; pin.Origin == "" {
		return pin, localrpc.Invalid("%.200q was imported from files, so it is never evicted", pin.Name)
	}
	p := &pinned{Pin: pin, Files: map[string]int{}}
	_ = d.eachSpan(func(l *remoteLayer, i int) error { p.Files[l.spanFile(i)] = l.Spans[i].Size; return nil })
	if ref, err := ParseReference(pin.Name); err == nil {
		p.Files[tagFile("", ref)] = 0
	}
	if err := c.admitPin(p); err != nil {
		return pin, err
	}
	files := slices.Collect(maps.Keys(p.Files))
	c.cached.Hold(files...)
	defer c.cached.Release(files...)
	if err := d.eachSpan(func(l *remoteLayer, i int) error { return l.store(ctx, i) }); err != nil {
		return pin, err
	}
	if err := syncFilesystem(c.dir); err != nil { // spans are not synced as they are written
		return pin, err
	}
	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	next := maps.Clone(c.holds.pins)
	next[p.Image] = p
	if err := writeDocument(c.pinsPath(), next); err != nil {
		return pin, err
	}
	return p.Pin, c.pinLocked(p)
}

// eachSpan visits the spans that have a part of a file.
func (d *device) eachSpan(visit func(*remoteLayer, int) error) error {
	var last *remoteLayer
	var next int
	for _, e := range d.extents {
		l := d.layers[e.Layer].(*remoteLayer)
		if l != last {
			last, next = l, 0
		}
		for next = max(next, l.Find(e.Offset)); next <= l.Find(e.Offset+e.Size-1); next++ {
			if err := visit(l, next); err != nil {
				return err
			}
		}
	}
	return nil
}

func sumOf(sizes map[string]int) (sum int64) {
	for _, size := range sizes {
		sum += int64(size)
	}
	return sum
}

func (c *Cache) admitPin(p *pinned) error {
	room := c.maxBytes() / 100 * pinPercent
	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	all := maps.Clone(p.Files)
	for _, other := range c.holds.pins {
		maps.Copy(all, other.Files)
	}
	if p.Bytes = sumOf(p.Files); sumOf(all) > room {
		return localrpc.Invalid("the pins would take %s, and may have %d%% of cache.max_size, which is %s",
			humanize.IBytes(uint64(sumOf(all))), pinPercent, humanize.IBytes(uint64(room)))
	}
	return nil
}

func syncFilesystem(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.Syncfs(int(f.Fd()))
}

// Unpin ends the pins that have a name, an origin or an image's ID.
func (c *Cache) Unpin(name string) error {
	c.holds.mu.Lock()
	defer c.holds.mu.Unlock()
	next := maps.Clone(c.holds.pins)
	maps.DeleteFunc(next, func(_ string, p *pinned) bool { return p.Name == name || p.Origin == name || p.Image == name })
	if len(next) == len(c.holds.pins) {
		return localrpc.NotFound("there is no pin %.200q", name)
	}
	if err := writeDocument(c.pinsPath(), next); err != nil {
		return err
	}
	for id := range c.holds.pins {
		if next[id] == nil {
			c.unpinLocked(id)
		}
	}
	return nil
}
