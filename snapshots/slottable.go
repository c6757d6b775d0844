package snapshots

import (
	"maps"
	"slices"
	"sync"

	"golang.org/x/time/rate"

	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
)

// slotTable has the open slots, and shows their folders in the two mounts.
type slotTable struct {
	views     *viewCache
	catalog   *catalog
	layers    *layerSet
	space     *space
	imageUses *imageUses
	vms       *mount
	images    *imageFiles
	reads     *readCounts
	// consoleRate limits the lines that all consoles together write to the log.
	consoleRate *rate.Limiter
	halts       *halts
	turns       *turns

	mu     sync.Mutex
	byName map[string]*slot
}

func newSlotTable(views *viewCache, catalog *catalog, layers *layerSet, space *space, uses *imageUses, vms *mount, images *imageFiles, reads *readCounts) *slotTable {
	return &slotTable{
		views: views, catalog: catalog, layers: layers, space: space, imageUses: uses, vms: vms, images: images, reads: reads,
		consoleRate: rate.NewLimiter(allLinesPerSecond, allLineBurst),
		halts:       newHalts(),
		turns:       newTurns(),
		byName:      map[string]*slot{},
	}
}

func (t *slotTable) open(name string) error {
	if !ids.Valid(name) {
		return localrpc.Invalid("malformed slot name %q", name)
	}
	sl := &slot{name: name, dir: t.vms.newDir(), imageDir: t.images.mount.newDir(), console: newConsole(t.consoleRate), space: t.space, turns: t.turns}
	sl.owner.slot = sl
	sl.console.onHalt = func() { t.halts.add(name) }
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byName[name] != nil {
		return localrpc.Invalid("slot %s is already open", name)
	}
	t.byName[name] = sl
	t.vms.link(sl.dir, consoleFile, t.vms.newFile(sl.console.file()))
	t.vms.link(t.vms.root, name, sl.dir)
	t.images.mount.link(t.images.mount.root, name, sl.imageDir)
	return nil
}

func (t *slotTable) close(name string) {
	t.mu.Lock()
	sl := t.byName[name]
	delete(t.byName, name)
	t.mu.Unlock()
	if sl == nil {
		return
	}
	if v, pause := t.detach(sl); v != nil {
		if pause != nil {
			t.views.keepPagesFor(pause, v, sl.patchable)
			close(pause.pauseDone)
		}
		t.views.release(v)
		t.views.trim()
	}
	t.vms.unlink(t.vms.root, name)
	t.images.mount.unlink(t.images.mount.root, name)
}

// detach marks a slot closed and releases its stacks and images. It returns the slot's view, which the caller
// must release, and its last capture if that was a pause. Both are nil if nothing was attached.
func (t *slotTable) detach(sl *slot) (*view, *snapshot) {
	sl.mu.Lock()
	defer sl.mu.Unlock()
	v := sl.view
	sl.closed = true
	sl.view = nil
	if v == nil {
		return nil, nil
	}
	sl.mapped.removeConsole(sl.console)
	sl.abortCaptureLocked()
	sl.top.discard()
	t.layers.assign(&sl.owner, nil, nil)
	t.imageUses.add(sl.platform, -1)
	sl.memory.close()
	sl.disk.close()
	t.images.release(sl, sl.platform.Image)
	t.images.release(sl, sl.platform.Modules)
	return v, sl.lastPause
}

func (t *slotTable) find(name string) (*slot, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if sl := t.byName[name]; sl != nil {
		return sl, nil
	}
	return nil, localrpc.NotFound("slot %s is not in the store", name)
}

// lockAttached returns a slot that has a VM's files, with its lock held.
func (t *slotTable) lockAttached(name string) (*slot, error) {
	sl, err := t.find(name)
	if err != nil {
		return nil, err
	}
	sl.mu.Lock()
	if sl.view == nil {
		sl.mu.Unlock()
		return nil, localrpc.Invalid("slot %s has nothing attached", name)
	}
	return sl, nil
}

func (t *slotTable) count() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byName)
}

func (t *slotTable) platform(name string) Platform {
	t.mu.Lock()
	defer t.mu.Unlock()
	if sl := t.byName[name]; sl != nil {
		return sl.platform
	}
	return Platform{}
}

// listWithSnapshots returns the platform of each slot, and the snapshots that exist at the same instant.
func (t *slotTable) listWithSnapshots() (map[string]Platform, []*snapshot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	platforms := map[string]Platform{}
	for name, sl := range t.byName {
		platforms[name] = sl.platform
	}
	return platforms, t.catalog.all()
}

func (t *slotTable) layerIDs() map[string][]string {
	t.mu.Lock()
	slots := slices.Collect(maps.Values(t.byName))
	t.mu.Unlock()
	found := map[string][]string{}
	for _, sl := range slots {
		sl.mu.RLock()
		if sl.view != nil {
			found[sl.name] = layerIDs(slices.Concat(sl.view.memory.layers, sl.memory.layers, sl.disk.layers))
		}
		sl.mu.RUnlock()
	}
	return found
}
