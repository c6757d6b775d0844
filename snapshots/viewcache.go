package snapshots

import (
	"container/list"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/localrpc"
)

const (
	// maxWaitForPause is how long a resume waits for the slot of the paused VM to close.
	maxWaitForPause = 50 * time.Millisecond
	// A view that no VM uses still has its layers' descriptors and indexes, which the kernel cannot reclaim as it does its pages.
	// The store keeps one for this much of the host's memory.
	memoryPerIdleView = 256 << 20
	minIdleViews      = 16
)

// viewCache opens snapshots as views and counts their users. It keeps the most recently used ones open when no VM uses them.
type viewCache struct {
	catalog *catalog
	layers  *layerSet
	files   *memoryFiles
	maxIdle int

	mu    sync.Mutex
	open  map[*view]*snapshot // the views that a snapshot keeps
	idle  list.List           // those of them that nothing else uses, the most recently used last
	bases map[string]*view    // the views that can be a base, by their top memory layer
}

func newViewCache(catalog *catalog, layers *layerSet, files *memoryFiles) *viewCache {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad pointer
	return &viewCache{
		catalog: catalog, layers: layers, files: files,
		maxIdle: max(minIdleViews, int(info.Totalram*uint64(info.Unit)/memoryPerIdleView)),
		open:    map[*view]*snapshot{},
		bases:   map[string]*view{},
	}
}

// acquire returns the view that an attachment asks for, which the caller must release. A VM that will boot gets an empty one.
func (c *viewCache) acquire(a Attachment) (*view, error) {
	if a.Snapshot != "" {
		return c.acquireSnapshot(a)
	}
	v, err := c.openLayers(manifest{Platform: a.Platform}, nil, nil)
	if err != nil {
		return nil, err
	}
	v.file = c.files.create(v, a.WriteOpens)
	return v, nil
}

func (c *viewCache) acquireSnapshot(a Attachment) (*view, error) {
	c.waitForPause(a.Snapshot)
	snap, err := c.catalog.lock(a.Snapshot)
	if err != nil {
		return nil, err
	}
	defer snap.mu.Unlock()
	if snap.platform.DiskOnly {
		return nil, localrpc.Invalid("snapshot %s has no memory", snap.id)
	}
	for _, l := range slices.Concat(snap.memory, snap.disk) {
		if err := l.verifyIfModified(); err != nil {
			return nil, err
		}
	}
	if snap.view == nil {
		v, err := c.openLocked(snap)
		if err != nil {
			return nil, err
		}
		c.publish(v, a.WriteOpens)
		c.setLocked(snap, v)
	}
	if a.Patchable {
		c.findPatch(snap.view)
	}
	c.hold(snap.view)
	return snap.view, nil
}

// waitForPause waits briefly for the slot of a VM that was just paused to close, since only then does the pause get that VM's cached pages.
func (c *viewCache) waitForPause(id string) {
	snap := c.catalog.find(id)
	if snap == nil || snap.pauseDone == nil {
		return
	}
	select {
	case <-snap.pauseDone:
	case <-time.After(maxWaitForPause):
	}
}

// openLayers returns a view with one user and no memory file yet.
func (c *viewCache) openLayers(m manifest, memory, disk []*layer) (*view, error) {
	if err := atLayerOpen.Reach(); err != nil {
		return nil, err
	}
	memoryStack, err := c.layers.openStack(memory)
	if err != nil {
		return nil, fmt.Errorf("open memory: %w", err)
	}
	diskStack, err := c.layers.openStack(disk)
	if err != nil {
		memoryStack.close()
		return nil, fmt.Errorf("open disk: %w", err)
	}
	return newView(m, memoryStack, diskStack), nil
}

// openLocked calls openLayers for a snapshot. The caller holds snap.mu.
func (c *viewCache) openLocked(snap *snapshot) (*view, error) {
	m, err := c.catalog.manifestLocked(snap)
	if err != nil {
		return nil, err
	}
	v, err := c.openLayers(m, snap.memory, snap.disk)
	if err != nil {
		return nil, err
	}
	if snap.pauseDone != nil {
		v.pause = snap
	}
	return v, nil
}

// publish gives a view its memory file, in the folder of views. Unless it is that of a pause, other views can then use it as their base.
func (c *viewCache) publish(v *view, writeOpens bool) {
	v.file = c.files.create(v, writeOpens)
	c.files.link(v.file)
	c.mu.Lock()
	defer c.mu.Unlock()
	if top := v.memory.top(); top != "" && v.baseID == "" && v.pause == nil {
		c.bases[top] = v
	}
}

func (c *viewCache) prepare(a Attachment) (string, error) {
	v, err := c.acquireSnapshot(a)
	if err != nil {
		return "", err
	}
	defer c.trim()
	defer c.release(v)
	mapped, _ := v.mapped(a.Patchable)
	return mapped.file.name, nil
}

func (c *viewCache) warmPrepared(id string) error {
	snap, err := c.catalog.lock(id)
	if err != nil {
		return err
	}
	v := snap.view
	if v == nil { // it has been closed since it was prepared
		snap.mu.Unlock()
		return nil
	}
	c.hold(v)
	snap.mu.Unlock()
	defer c.release(v)
	return c.warm(v, true)
}

// warm fills the page cache for a VM that starts from v, which the caller holds.
func (c *viewCache) warm(v *view, patched bool) error { return c.files.warm(v.mapped(patched)) }

// hold adds a user to a view that has at least one.
func (c *viewCache) hold(v *view) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v.users.Add(1)
	c.updateIdleLocked(v)
}

// release removes a user, and closes the view if that was the last.
func (c *viewCache) release(v *view) {
	c.mu.Lock()
	last := v.users.Add(-1) == 0
	if top := v.memory.top(); last && c.bases[top] == v {
		delete(c.bases, top)
	}
	c.updateIdleLocked(v)
	c.mu.Unlock()
	if !last {
		return
	}
	if f := v.file; f != nil && f.view.Load() == v { // otherwise a later pause has inherited the file
		c.files.unlink(f)
	}
	v.reading.Lock()
	v.memory.close()
	v.disk.close()
	v.reading.Unlock()
	if p := v.patch.Load(); p != nil {
		c.release(p.base)
	}
}

// setLocked makes v, which may be nil, the view that a snapshot keeps. It changes no count of users. The caller holds snap.mu.
func (c *viewCache) setLocked(snap *snapshot, v *view) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if old := snap.view; old != nil {
		delete(c.open, old)
		c.updateIdleLocked(old)
	}
	snap.view = v
	if v != nil {
		c.open[v] = snap
		c.updateIdleLocked(v)
	}
}

// updateIdleLocked moves v to the end of the idle list, or off the list if it is not idle. The caller holds c.mu.
func (c *viewCache) updateIdleLocked(v *view) {
	if v.idleEntry != nil {
		c.idle.Remove(v.idleEntry)
		v.idleEntry = nil
	}
	if c.open[v] != nil && v.idle() {
		v.idleEntry = c.idle.PushBack(v)
	}
}

// dropLocked releases the view that a snapshot keeps, if it has one. The caller holds snap.mu.
func (c *viewCache) dropLocked(snap *snapshot) {
	if v := snap.view; v != nil {
		c.setLocked(snap, nil)
		c.release(v)
	}
}

// dropIdleUsersOf closes the idle views of the snapshots that have a layer.
func (c *viewCache) dropIdleUsersOf(layerID string) {
	for _, o := range c.layers.ownersOf(layerID) {
		if o.snap == nil {
			continue
		}
		o.snap.mu.Lock()
		if o.snap.view != nil && o.snap.view.idle() {
			c.dropLocked(o.snap)
		}
		o.snap.mu.Unlock()
	}
}

// trim closes the least recently used idle views, beyond maxIdle.
func (c *viewCache) trim() {
	surplus := map[*view]*snapshot{}
	c.mu.Lock()
	for e := c.idle.Front(); len(surplus) < c.idle.Len()-c.maxIdle; e = e.Next() {
		v := e.Value.(*view)
		surplus[v] = c.open[v]
	}
	c.mu.Unlock()
	for v, snap := range surplus {
		// Skip a locked snapshot: its holder may be waiting for the disk or the bucket. The next trim closes it.
		if !snap.mu.TryLock() {
			continue
		}
		if snap.view == v && v.idle() {
			c.dropLocked(snap)
		}
		snap.mu.Unlock()
	}
}
