package templates

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/vmunit"
)

// maxMaking bounds the automatic templates that are being made, each of which outlasts its caller.
const maxMaking = 256

// Automatic is a template that a create has made for itself, of one image in one size. It can be made again, so it is only a cache.
type Automatic struct {
	// Source is the image's full reference, or its ID.
	Source string `json:"source"`
	Team   string `json:"team"`
	Build
	usedAt time.Time
}

// making is an automatic template on its way. Its snapshot is held until the last waiter has seen it.
type making struct {
	done    chan struct{}
	build   Build
	err     error
	waiters int
}

type automatics struct {
	table     records.Table[Automatic]
	collector *sandbox.Collector

	// writing is held through each change, so that mu need not be held across I/O.
	writing sync.Mutex
	mu      sync.Mutex
	byID    map[string]*Automatic
	making  map[string]*making
}

// AutomaticTable is where automatic templates are recorded.
func AutomaticTable(db *records.DB) records.Table[Automatic] {
	return records.NewTable[Automatic](db, "automatic")
}

func openAutomatics(db *records.DB, collector *sandbox.Collector) (*automatics, error) {
	as := &automatics{
		table: AutomaticTable(db), collector: collector, byID: map[string]*Automatic{}, making: map[string]*making{},
	}
	all, err := as.table.All()
	for id, a := range all {
		a.usedAt, as.byID[id] = a.CreatedAt, &a
		collector.Hold(a.Snapshot)
	}
	return as, err
}

func (as *automatics) put(id string, a *Automatic) error {
	as.writing.Lock()
	defer as.writing.Unlock()
	a.CreatedAt = time.Now().UTC()
	if err := as.table.Put(id, *a); err != nil {
		return err
	}
	as.mu.Lock()
	defer as.mu.Unlock()
	as.collector.Hold(a.Snapshot)
	if old := as.byID[id]; old != nil {
		as.collector.Release(old.Snapshot)
	}
	a.usedAt, as.byID[id] = a.CreatedAt, a
	return nil
}

func (as *automatics) list() (list []Automatic) {
	as.mu.Lock()
	defer as.mu.Unlock()
	for _, a := range as.byID {
		list = append(list, *a)
	}
	return list
}

func (as *automatics) drop(match func(*Automatic) bool) error {
	as.writing.Lock()
	defer as.writing.Unlock()
	for _, a := range as.list() {
		if !match(&a) {
			continue
		}
		id := automaticID(a.Team, a.Source, sizeOf(a.Shape))
		if err := as.table.Delete(id); err != nil {
			return err
		}
		as.mu.Lock()
		delete(as.byID, id)
		as.mu.Unlock()
		as.collector.Release(a.Snapshot)
	}
	return nil
}

func automaticID(team, source string, size Size) string {
	sum := sha256.Sum256(fmt.Append(nil, team, " ", source, " ", size))
	return hex.EncodeToString(sum[:10])
}

// holdOfImage returns the automatic template of a reference to a registry, with its snapshot held.
func (c *Catalog) holdOfImage(ctx context.Context, team, reference string, size Size) (Template, Build, error) {
	ref, err := imagecache.ParseReference(reference)
	if err != nil {
		return Template{}, Build{}, err
	}
	size = size.or(c.Defaults)
	build, err := c.holdAutomatic(ctx, team, ref.Name(), size, func(ctx context.Context) (Build, error) {
		image, err := c.holdImage(ctx, team, Source{Remote: &imagecache.Remote{Reference: reference}})
		return buildOf(image, size), err
	})
	return Template{ID: automaticID(team, ref.Name(), size), Name: reference}, build, err
}

// holdResized returns a build that is only an image, which the caller holds, in another size.
func (c *Catalog) holdResized(ctx context.Context, team string, build Build, size Size) (Build, error) {
	if build.Image == "" {
		return build, fmt.Errorf("%w size: a snapshot cannot be resized, and this one has %d CPUs, %d MiB of memory and %d MiB of disk",
			ErrInvalid, build.VCPUs, build.MemoryMiB, build.DiskMiB)
	}
	if _, err := c.launcher.Describe(ctx, build.Snapshot); err != nil && c.Cluster != nil { // which brings its image here
		return build, err
	}
	return c.holdAutomatic(ctx, team, build.Image, size, func(context.Context) (Build, error) {
		c.collector.Hold(build.Image)
		return Build{Image: build.Image, Shape: size.shape(build.Root)}, nil
	})
}

// holdAutomatic finds or makes an automatic template. begin gives the start of its build, with the image held.
// The making goes on if the caller leaves, and the caller's retry joins it.
func (c *Catalog) holdAutomatic(ctx context.Context, team, source string, size Size, begin func(context.Context) (Build, error)) (Build, error) {
	if err := size.Check(); err != nil {
		return Build{}, err
	}
	identity, err := c.launcher.Identity(ctx)
	if err != nil {
		return Build{}, err
	}
	as, id := c.automatic, automaticID(team, source, size)
	build, m, err := as.holdOrJoin(id, identity, func(m *making) {
		c.make(context.WithoutCancel(ctx), id, Automatic{Team: team, Source: source}, m, begin)
	})
	if m == nil {
		return build, err
	}
	defer as.leave(m)
	select {
	case <-m.done:
		c.collector.Hold(m.build.Snapshot)
		return m.build, m.err
	case <-ctx.Done():
		return Build{}, context.Cause(ctx)
	}
}

// holdOrJoin returns a template that runs on this VMM, or else its making, which it starts if need be.
func (as *automatics) holdOrJoin(id string, vmm vmunit.Identity, start func(*making)) (Build, *making, error) {
	as.mu.Lock()
	defer as.mu.Unlock()
	switch a := as.byID[id]; {
	case as.making[id] != nil:
	case a != nil && vmm.Keeps(a.VMM):
		a.usedAt = time.Now()
		as.collector.Hold(a.Snapshot)
		return a.Build, nil, nil
	case len(as.making) >= maxMaking:
		return Build{}, nil, fmt.Errorf("%w: %d images are being prepared already", sandbox.ErrFull, maxMaking)
	default:
		as.making[id] = &making{done: make(chan struct{}), waiters: 1}
		go start(as.making[id])
	}
	as.making[id].waiters++
	return Build{}, as.making[id], nil
}

func (as *automatics) leave(m *making) {
	as.mu.Lock()
	defer as.mu.Unlock()
	if m.waiters--; m.waiters == 0 {
		as.collector.Release(m.build.Snapshot)
		as.collector.Wake()
	}
}

func (c *Catalog) make(ctx context.Context, id string, a Automatic, m *making, begin func(context.Context) (Build, error)) {
	as := c.automatic
	build, err := begin(ctx)
	var release func()
	if err == nil {
		defer c.collector.Release(build.Image)
		// Or a team could have VMs of any size started for it.
		release, err = c.sandboxes.Admit(ctx, a.Team, build.Shape)
	}
	if err == nil {
		err = c.fromImage(ctx, build, func(build Build) error {
			a.Build = build
			if err := as.put(id, &a); err != nil {
				return err
			}
			c.collector.Hold(build.Snapshot)
			m.build = build
			return nil
		})
		release()
	}
	if m.err = err; err == nil {
		// The cache makes room for it before any sandbox can have ended and left it idle.
		err = c.collector.MakeRoom(ctx)
	}
	if err != nil {
		slog.Warn("cannot prepare an image", "image", a.Source, "team", a.Team, "error", err)
	}
	as.mu.Lock()
	delete(as.making, id)
	as.mu.Unlock()
	close(m.done)
	as.leave(m)
}
