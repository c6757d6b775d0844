package fakevm

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"agentenv/imagecache"
	"agentenv/internal/bucket"
	"agentenv/internal/localrpc"
)

// Registry has the images that hosts can pull. The zero value is empty.
type Registry struct {
	contents sync.Map
	// seen has every image that a host has had, by ID, for those that adopt one from the bucket.
	seen sync.Map
}

// Push makes a reference name an image with some content.
func (r *Registry) Push(reference, content string) { r.contents.Store(reference, content) }

// Images is a process's client of the image service.
type Images struct{ process *Process }

// Images returns that client.
func (p *Process) Images() Images { return Images{p} }

// imageOf gives an image its content as the variable IMAGE. A content that begins with "CMD " is also its entrypoint's script.
func imageOf(content string) imagecache.Image {
	image := imagecache.Image{ID: fmt.Sprintf("%x", sha256.Sum256([]byte(content))), Env: []string{"IMAGE=" + content}}
	if script, ok := strings.CutPrefix(content, "CMD "); ok {
		image.Command = []string{script}
	}
	return image
}

func (i Images) add(step string, image imagecache.Image, lease string) (imagecache.Image, error) {
	known, _ := i.process.host.registry.seen.LoadOrStore(image.ID, image)
	image = known.(imagecache.Image)
	return image, i.process.do(step, func(h *Host) error {
		h.images[image.ID], h.leases[lease] = image, image.ID
		return nil
	})
}

var builtHead = regexp.MustCompile(`\{.*"agentenvBuilt":true\}`)

func (i Images) Import(_ context.Context, stream io.Reader, lease string) (imagecache.Image, error) {
	content, err := io.ReadAll(stream)
	if err != nil {
		return imagecache.Image{}, err
	}
	if head := builtHead.Find(content); head != nil { // the rest depends on which layers were known
		image := imageOf(string(head))
		image.Built = true
		return i.add("Import", image, lease)
	}
	return i.add("Import", imageOf(string(content)), lease)
}

func (i Images) Pull(_ context.Context, r imagecache.Remote, lease string) (imagecache.Image, error) {
	content, found := i.process.host.registry.contents.Load(r.Reference)
	if !found {
		return imagecache.Image{}, localrpc.NotFound("the registry has no such image")
	}
	return i.add("Pull", imageOf(content.(string)), lease)
}

func (i Images) Adopt(_ context.Context, s imagecache.Shared, lease string) (imagecache.Image, error) {
	return i.add("AdoptImage", imagecache.Image{ID: s.ID}, lease)
}

func (i Images) Leases(context.Context) (l imagecache.Leases, err error) {
	err = i.process.do("Leases", func(h *Host) error { l.Names = slices.Collect(maps.Keys(h.leases)); return nil })
	return l, err
}

// Collect deletes at once every image that is not kept, leased or pinned.
func (i Images) Collect(_ context.Context, c imagecache.Collection) error {
	return i.process.do("Collect", func(h *Host) error {
		for _, lease := range c.Ended.Names {
			delete(h.leases, lease)
		}
		keep := slices.Concat(c.Keep, slices.Collect(maps.Values(h.leases)), slices.Collect(maps.Values(h.pins)))
		maps.DeleteFunc(h.images, func(id string, _ imagecache.Image) bool { return !slices.Contains(keep, id) })
		return nil
	})
}

func (i Images) Pin(_ context.Context, pin imagecache.Pin) (imagecache.Pin, error) {
	return pin, i.process.do("Pin", func(h *Host) error { h.pins[pin.Name] = pin.Image; return nil })
}

func (i Images) Unpin(_ context.Context, name string) error {
	return i.process.do("Unpin", func(h *Host) error {
		if h.pins[name] == "" {
			return localrpc.NotFound("there is no pin %s", name)
		}
		delete(h.pins, name)
		return nil
	})
}

// Contents gives an image one layer, which is its content.
func (i Images) Contents(_ context.Context, id, lease string) (c imagecache.Contents, err error) {
	err = i.process.do("Contents", func(h *Host) error {
		if c, err = h.contents(id); err == nil {
			h.leases[lease] = id
		}
		return err
	})
	return c, err
}

func (i Images) Imported(_ context.Context, id string) (c imagecache.Contents, err error) {
	i.process.host.locked(func() { c, err = i.process.host.contents(id) })
	return c, err
}

func (i Images) ReadLayer(_ context.Context, of imagecache.LayerOf, p []byte, off int64) error {
	return i.process.do("ReadLayer", func(h *Host) error {
		_, err := strings.NewReader(contentOf(h.images[of.Image])).ReadAt(p, off)
		return err
	})
}

func (h *Host) contents(id string) (imagecache.Contents, error) {
	image, found := h.images[id]
	if !found {
		return imagecache.Contents{}, localrpc.NotFound("there is no image %q", id)
	}
	return imagecache.Contents{Image: image, Layers: []imagecache.Layer{{DiffID: id, Size: int64(len(contentOf(image)))}}}, nil
}

func contentOf(image imagecache.Image) string {
	return strings.TrimPrefix(strings.Join(image.Env, ""), "IMAGE=")
}

func (Images) Export(context.Context, string) ([]string, error)    { return nil, nil }
func (Images) Evict(context.Context, map[string]bucket.File) error { return nil }
func (Images) Usage(context.Context) (imagecache.Usage, error)     { return imagecache.Usage{}, nil }
func (Images) Clear(context.Context, bool) error                   { return nil }
func (Images) SetReserve(context.Context, int64) error             { return nil }
