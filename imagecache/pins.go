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
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"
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

// pins keeps whole images in the cache, and their list in a file.
type pins struct {
	dir      string
	folders  folders
	holds    *holds
	devices  *devices
	settings *settings
	// adding lets one pin be added at a time, so that two cannot both be admitted into the same room.
	adding *semaphore.Weighted

	mu      sync.Mutex
	byImage map[string]*pinned
}

func newPins(dir string, folders folders, holds *holds, devices *devices, settings *settings) *pins {
	return &pins{
		dir: dir, folders: folders, holds: holds, devices: devices, settings: settings,
		adding: semaphore.NewWeighted(1), byImage: map[string]*pinned{},
	}
}

func pinsPath(dir string) string { return filepath.Join(dir, "pins") }

func readPins(dir string) (stored map[string]*pinned, err error) {
	err = readDocument(pinsPath(dir), &stored)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return stored, err
}

func (ps *pins) load() error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	stored, err := readPins(ps.dir)
	if err != nil {
		return fmt.Errorf("%w; delete the file, and pin the images again", err)
	}
	for _, p := range stored {
		if err := ps.pinLocked(p); err != nil {
			slog.Error("a pinned image cannot be read; pull and pin it again", "name", p.Name, "error", err)
		}
	}
	return nil
}

func (ps *pins) pinLocked(p *pinned) error {
	if err := ps.holds.hold(p.Image); err != nil {
		return err
	}
	ps.folders.cached.Hold(slices.Collect(maps.Keys(p.Files))...)
	ps.unpinLocked(p.Image)
	ps.byImage[p.Image] = p
	return nil
}

func (ps *pins) unpinLocked(id string) {
	if p := ps.byImage[id]; p != nil {
		ps.folders.cached.Release(slices.Collect(maps.Keys(p.Files))...)
		ps.holds.release(id)
		delete(ps.byImage, id)
	}
}

func (ps *pins) list() []Pin {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	list := []Pin{}
	for _, p := range ps.byImage {
		list = append(list, p.Pin)
	}
	slices.SortFunc(list, func(a, b Pin) int { return cmp.Or(strings.Compare(a.Name, b.Name), strings.Compare(a.Image, b.Image)) })
	return list
}

func (ps *pins) add(ctx context.Context, pin Pin) (Pin, error) {
	if err := ps.adding.Acquire(ctx, 1); err != nil {
		return pin, err
	}
	defer ps.adding.Release(1)
	d, err := ps.devices.get(pin.Image)
	if err != nil {
		return pin, err
	}
	index, err := readIndex(ps.folders.of(pin.Image), pin.Image)
	if err != nil {
		return pin, err
	}
	pin.Origin = index.Image.Origin
	if pin.Origin == "" {
		return pin, localrpc.Invalid("%.200q was imported from files, so it is never evicted", pin.Name)
	}
	p := &pinned{Pin: pin, Files: map[string]int{}}
	_ = d.eachSpan(func(l *remoteLayer, i int) error { p.Files[l.spanFile(i)] = l.Spans[i].Size; return nil })
	if ref, err := ParseReference(pin.Name); err == nil {
		p.Files[tagFile("", ref)] = 0
	}
	if err := ps.admit(p); err != nil {
		return pin, err
	}
	files := slices.Collect(maps.Keys(p.Files))
	ps.folders.cached.Hold(files...)
	defer ps.folders.cached.Release(files...)
	if err := d.eachSpan(func(l *remoteLayer, i int) error { return l.store(ctx, i) }); err != nil {
		return pin, err
	}
	if err := syncFilesystem(ps.dir); err != nil { // spans are not synced as they are written
		return pin, err
	}
	ps.mu.Lock()
	defer ps.mu.Unlock()
	next := maps.Clone(ps.byImage)
	next[p.Image] = p
	if err := ps.storeLocked(next); err != nil {
		return pin, err
	}
	return p.Pin, ps.pinLocked(p)
}

// storeLocked writes a new list. A write can fail after it has replaced the file, so the old list is then put back.
func (ps *pins) storeLocked(next map[string]*pinned) error {
	err := writeDocument(pinsPath(ps.dir), next)
	if err != nil {
		_ = writeDocument(pinsPath(ps.dir), ps.byImage) // if this fails too, the next change repairs the file
	}
	return err
}

// eachSpan visits each span that has a part of some file. The device must be that of a registry's image.
func (d *device) eachSpan(visit func(*remoteLayer, int) error) error {
	var last *remoteLayer
	var next int
	for _, e := range d.extents {
		l := d.layers[e.Layer].(*remoteLayer)
		if l != last {
			last, next = l, 0
		}
		next = max(next, l.Find(e.Offset)) // small files share spans, which are visited once
		for ; next <= l.Find(e.Offset+e.Size-1); next++ {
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

// admit sets p.Bytes, and refuses a pin that would take the pins past their part of the limit.
func (ps *pins) admit(p *pinned) error {
	room := ps.settings.maxBytes() / 100 * pinPercent
	ps.mu.Lock()
	defer ps.mu.Unlock()
	all := maps.Clone(p.Files)
	for _, other := range ps.byImage {
		maps.Copy(all, other.Files)
	}
	p.Bytes = sumOf(p.Files)
	if sumOf(all) > room {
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

func (ps *pins) remove(name string) error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	next := maps.Clone(ps.byImage)
	maps.DeleteFunc(next, func(_ string, p *pinned) bool { return p.Name == name || p.Origin == name || p.Image == name })
	if len(next) == len(ps.byImage) {
		return localrpc.NotFound("there is no pin %.200q", name)
	}
	if err := ps.storeLocked(next); err != nil {
		return err
	}
	for id := range ps.byImage {
		if next[id] == nil {
			ps.unpinLocked(id)
		}
	}
	return nil
}
