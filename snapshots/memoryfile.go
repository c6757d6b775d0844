package snapshots

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/bucket"
	"agentenv/internal/ids"
)

// probes is how many pages of a working set are looked for, to learn whether the host has reclaimed it.
const probes = 4

// memoryFile is the inode that shows a view's memory. Its cached pages are what makes a restore quick,
// so it is linked in the folder of views between VMs, and passes from one pause of a sandbox to the next.
type memoryFile struct {
	name string
	node *node
	view atomic.Pointer[view]
	// pushing is held while pages are pushed.
	pushing sync.Mutex
	// pushed has the chunks that were warmed, in order.
	pushed []uint32
}

// memoryFiles makes memory files, and pushes their pages into the kernel's page cache.
type memoryFiles struct {
	mount *mount
	dir   *node // the folder of views, which keeps each inode, and so its pages, cached between VMs
	reads *atomic.Int64
}

func newMemoryFiles(m *mount, reads *atomic.Int64) *memoryFiles {
	dir := m.newDir()
	m.link(m.root, viewsDir, dir)
	return &memoryFiles{mount: m, dir: dir, reads: reads}
}

func (m *memoryFiles) create(v *view, writeOpens bool) *memoryFile {
	f := &memoryFile{name: ids.New()}
	f.view.Store(v)
	f.node = m.mount.newFile(&file{size: v.size, read: ignoreCancel(f.read), cached: true, writeOpens: writeOpens, reads: m.reads})
	return f
}

func (m *memoryFiles) link(f *memoryFile)   { m.mount.link(m.dir, f.name, f.node) }
func (m *memoryFiles) unlink(f *memoryFile) { m.mount.unlink(m.dir, f.name) }

// read tries again if it failed because another view inherited the file meanwhile.
func (f *memoryFile) read(p []byte, off int64) error {
	for {
		v := f.view.Load()
		err := v.read(p, off)
		if err == nil {
			return nil
		}
		if f.view.Load() == v {
			v.logReadFailure(err)
			return err
		}
	}
}

// cached reports whether the kernel still seems to have what was pushed.
func (f *memoryFile) cached(m *mount) bool {
	var missing atomic.Bool
	var wg sync.WaitGroup
	for i := 0; i < probes && f.pushed != nil; i++ {
		wg.Go(func() {
			if !m.has(f.node, int64(f.pushed[(len(f.pushed)-1)*i/(probes-1)])*chunkSize) {
				missing.Store(true)
			}
		})
	}
	wg.Wait()
	return !missing.Load()
}

// warm pushes those of a view's chunks that the page cache lacks.
func (m *memoryFiles) warm(v *view, wanted []uint32) error {
	f := v.file
	f.pushing.Lock()
	defer f.pushing.Unlock()
	if err := atWarm.Reach(); err != nil {
		return err
	}
	if !f.cached(m.mount) {
		f.pushed = nil
	}
	var parts []extent
	for _, c := range wanted {
		if _, there := slices.BinarySearch(f.pushed, c); !there {
			parts = appendRange(parts, c*chunkBlocks, chunkBlocks)
		}
	}
	// The kernel takes nothing once it has dropped the inode. The guest then faults its pages in.
	if accepted, err := m.push(v, parts); !accepted {
		return err
	}
	if parts != nil {
		f.pushed = union(f.pushed, wanted)
	}
	return nil
}

func appendRange(parts []extent, start, count uint32) []extent {
	if n := len(parts) - 1; n >= 0 && parts[n].end() == start {
		parts[n].Count += count
		return parts
	}
	return append(parts, extent{Start: start, Count: count})
}

const (
	// pushStep is few enough blocks to stay in the CPU's cache from the read through the checksum to the copy.
	pushStep = 64
	// Local layers are pushed by one worker for each CPU. Layers in the bucket get more workers, which mostly wait for the network.
	maxPushers, remotePushers = 8, 16
)

var transfers = sync.Pool{New: func() any { return new([pushStep * BlockSize]byte) }}

// push copies parts of a view's memory into the page cache of its file, and reports whether the kernel accepted all of them.
func (m *memoryFiles) push(v *view, parts []extent) (accepted bool, err error) {
	var steps []extent
	for _, part := range parts {
		for block := part.Start; block < part.end(); block += pushStep {
			steps = append(steps, extent{Start: block, Count: min(pushStep, part.end()-block)})
		}
	}
	workers := min(runtime.GOMAXPROCS(0), maxPushers)
	if slices.ContainsFunc(v.memory.layers, func(l *layer) bool { return l.remote.Size > 0 }) {
		workers = remotePushers
	}
	var g errgroup.Group
	var failed atomic.Bool
	for share := range slices.Chunk(steps, len(steps)/workers+1) {
		g.Go(func() error {
			buf := transfers.Get().(*[pushStep * BlockSize]byte)
			defer transfers.Put(buf)
			for _, step := range share {
				data := buf[:step.Count*BlockSize]
				err := v.memory.readWith(data, step.Start, bucket.Try)
				if err != nil || !m.mount.push(v.file.node, int64(step.Start)*BlockSize, data) {
					failed.Store(true)
					return err
				}
			}
			return nil
		})
	}
	err = g.Wait()
	return !failed.Load(), err
}
