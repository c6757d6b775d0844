package engine

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/keyed"
	"agentenv/internal/records"
	"agentenv/snapshots"
	"agentenv/vmunit"
)

// Blank is the snapshot of a booted kernel and agent with nothing mounted. Restoring it is much quicker than a boot.
type Blank struct {
	Snapshot  string `json:"snapshot"`
	VCPUs     int    `json:"vcpus"`
	MemoryMiB int    `json:"memoryMiB"`
	// UsedAt is stored only once, when the blank is made.
	UsedAt time.Time `json:"usedAt"`

	hold *collector.Hold
}

// BlankTable is where blanks are recorded.
func BlankTable(db *records.DB) records.Table[Blank] { return records.NewTable[Blank](db, "blanks") }

// Blanks keeps one blank for each size of VM.
type Blanks struct {
	engine  *Engine
	kernels *Kernels
	agent   string
	table   records.Table[Blank]
	// booting has a lock for each blank, so that all who want one share its boot.
	booting keyed.Locks

	mu    sync.Mutex
	byKey map[string]Blank // a key names all that went into the blank
}

// OpenBlanks loads the blanks. agent is the path of agentenv-guest.
func OpenBlanks(db *records.DB, engine *Engine, kernels *Kernels, agent string) (*Blanks, error) {
	b := &Blanks{engine: engine, kernels: kernels, agent: agent, table: BlankTable(db), byKey: map[string]Blank{}}
	all, err := b.table.All()
	for key, blank := range all {
		blank.hold = engine.Holds.Hold(blank.Snapshot)
		b.byKey[key] = blank
	}
	return b, err
}

// hold returns the blank snapshot of a size, booting one if there is none.
func (b *Blanks) hold(ctx context.Context, size vmunit.Size) (*collector.Hold, error) {
	identity, err := b.engine.Identity(ctx)
	if err != nil {
		return nil, err
	}
	agent, err := kernel.AgentID(b.agent)
	if err != nil {
		return nil, fmt.Errorf("read the guest agent: %w", err)
	}
	installed, done := b.kernels.use()
	defer done()
	generation := strings.Join([]string{identity.String(), installed.ID, installed.Modules, agent, ""}, "/")
	key := fmt.Sprintf("%s%dx%d", generation, size.VCPUs, size.MemoryMiB)
	unlock, err := b.booting.Lock(ctx, key)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if hold := b.holdExisting(key); hold != nil {
		return hold, nil
	}
	// The blanks of other kernels, agents and VMMs will not be asked for again.
	if err := b.drop(func(key string, _ Blank) bool { return !strings.HasPrefix(key, generation) }); err != nil {
		return nil, err
	}
	// The boot goes on if the caller leaves, so that its retry finds the blank.
	hold, err := b.boot(context.WithoutCancel(ctx), key, installed, Blank{VCPUs: size.VCPUs, MemoryMiB: size.MemoryMiB})
	if err != nil {
		return nil, fmt.Errorf("boot the guest kernel: %w", err)
	}
	return hold, nil
}

func (b *Blanks) holdExisting(key string) *collector.Hold {
	b.mu.Lock()
	defer b.mu.Unlock()
	blank, found := b.byKey[key]
	if !found {
		return nil
	}
	blank.UsedAt = time.Now().UTC()
	b.byKey[key] = blank
	return b.engine.Holds.Hold(blank.Snapshot)
}

// boot makes and records a blank, and returns its snapshot held for the caller too.
func (b *Blanks) boot(ctx context.Context, key string, k Kernel, blank Blank) (*collector.Hold, error) {
	if err := kernel.WriteInitramfs(filepath.Join(b.kernels.dir, k.ID), b.agent); err != nil {
		return nil, err
	}
	vm, err := b.engine.Boot(ctx, "agentenv blank boot",
		snapshots.Platform{VCPUs: blank.VCPUs, MemoryMiB: blank.MemoryMiB, Kernel: k.ID, Modules: k.Modules},
		vmunit.Kernel{Image: filepath.Join(k.ID, kernel.ImageFile), Initramfs: filepath.Join(k.ID, kernel.InitramfsFile)})
	if err != nil {
		return nil, err
	}
	defer vm.Kill()
	blank.hold, err = vm.Save(ctx, false)
	if err != nil {
		return nil, err
	}
	blank.Snapshot = blank.hold.ID()
	blank.UsedAt = time.Now().UTC()
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.table.Put(key, blank); err != nil {
		blank.hold.Close()
		return nil, err
	}
	b.byKey[key] = blank
	return b.engine.Holds.Hold(blank.Snapshot), nil
}

// List returns the blanks in no order.
func (b *Blanks) List() []Blank {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Values(b.byKey))
}

// Drop forgets a blank. The next VM of its size costs a boot.
func (b *Blanks) Drop(snapshot string) error {
	return b.drop(func(_ string, blank Blank) bool { return blank.Snapshot == snapshot })
}

func (b *Blanks) drop(match func(key string, blank Blank) bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for key, blank := range b.byKey {
		if !match(key, blank) {
			continue
		}
		if err := b.table.Delete(key); err != nil {
			return err
		}
		delete(b.byKey, key)
		blank.hold.Close()
	}
	return nil
}
