package vmunit

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
	"agentenv/vmunit/network"
)

const (
	// startTimeout bounds the start of a slot. It is generous because the host itself may be emulated.
	startTimeout = 2 * time.Minute
	storeTimeout = 30 * time.Second
)

// Files gives each slot the folders in which its VM's files will appear.
type Files interface {
	OpenSlot(ctx context.Context, name string) error
	CloseSlot(ctx context.Context, name string) error
	SlotDirs(name string) (vm, images string)
	Console(ctx context.Context, name string) (string, error)
}

// Config is what slots are made from.
type Config struct {
	Driver     Driver
	Supervisor Supervisor
	Network    *network.Host
	Files      Files
	// Dir holds a folder for each slot, and only root may enter it.
	Dir        string
	KernelsDir string
	// Idle is how many slots are kept ready, and MaxIdle how many after a burst that needed them.
	Idle, MaxIdle int
	// Size is what the first claim is expected to ask for.
	Size Size
}

// Pool starts slots ahead of need, and owns each until it is released.
type Pool struct {
	Config
	idle      chan *Slot
	refill    chan time.Duration
	releasing chan struct{}
	ctx       context.Context // ends with Close
	cancel    context.CancelFunc
	wg        sync.WaitGroup
	// stopFilling ends the filler and waits for it.
	stopFilling func()
	// killedAll is the reason of the latest KillAll. Each call stores a new pointer, by which start notices one that ran meanwhile.
	killedAll atomic.Pointer[string]
	lastSize  atomic.Pointer[Size]

	mu       sync.Mutex
	identity Identity
	program  *Program // nil until the VMM has been found
	slots    map[string]*Slot
	// extra is how many claims have lately found no idle slot.
	extra int
}

// NewPool returns a pool that has adopted the slots of an earlier process. It keeps
// those that are named in keep for Find, and they linger. It kills the rest.
func NewPool(ctx context.Context, config Config, keep []string) (*Pool, error) {
	p := &Pool{
		Config: config, idle: make(chan *Slot, max(config.Idle, config.MaxIdle)), refill: make(chan time.Duration, 1), releasing: make(chan struct{}, maxReleases),
		slots: map[string]*Slot{},
	}
	p.lastSize.Store(&config.Size)
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.stopFilling = func() {}
	if err := errors.Join(os.MkdirAll(p.Dir, 0o700), os.MkdirAll(p.KernelsDir, 0o755), os.Chmod(p.KernelsDir, 0o755)); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(p.Dir)
	if err != nil {
		return nil, err
	}
	keep = slices.Sorted(slices.Values(keep))
	var g errgroup.Group
	g.SetLimit(maxReleases)
	for _, entry := range entries {
		g.Go(func() error {
			_, kept := slices.BinarySearch(keep, entry.Name())
			if err := p.adopt(ctx, entry.Name(), kept); err != nil {
				return fmt.Errorf("adopt slot %s: %w", entry.Name(), err)
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		p.Close()
		return nil, err
	}
	filling, cancel := context.WithCancel(p.ctx)
	done := make(chan struct{})
	p.stopFilling = func() { cancel(); <-done }
	go func() { defer close(done); p.keepFull(filling) }()
	return p, nil
}

func (p *Pool) newSlot(name string, link int) *Slot {
	s := &Slot{Name: name, pool: p, link: link, released: make(chan struct{}), killed: make(chan struct{}), conns: map[*conn]struct{}{}}
	s.life, s.end = context.WithCancelCause(context.Background())
	return s
}

// A slot's name ends in linkSeparator and the number of its network link, so that the next process can tell the link from the folder alone.
const linkSeparator = "n"

// adopt takes over a slot of an earlier process if keep is set. Otherwise it cleans the slot up.
func (p *Pool) adopt(ctx context.Context, name string, keep bool) error {
	link, err := strconv.Atoi(name[strings.LastIndex(name, linkSeparator)+1:])
	if err != nil {
		return err
	}
	p.Network.Keep(link)
	s := p.newSlot(name, link)
	if s.process, err = p.Supervisor.findVM(ctx, name, s.dir()); err != nil {
		return err
	}
	if s.process != nil && keep {
		// If the store does not know the slot, it has been restarted, and the VM has lost its memory.
		if _, err := p.Files.Console(ctx, name); !storeEnded(err) {
			s.ns, _ = network.OpenNamespace(s.process.PID) // fails only if it has just exited
		}
	}
	switch {
	case s.ns != nil:
		s.Linger()
		p.own(s)
	case keep: // its VM has ended, but the store may still have its disk
		s.end(s.exitCause())
		s.Linger()
		p.mu.Lock()
		p.slots[name] = s
		p.mu.Unlock()
		p.wg.Go(s.retire)
	default:
		s.Kill()
		s.release()
	}
	return nil
}

// Find returns a slot that has not been released, or nil.
func (p *Pool) Find(name string) *Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.slots[name]
}

// Usage counts the slots.
type Usage struct {
	Idle int `json:"idle"`
	Busy int `json:"busy"`
	// Wanted is how many idle ones there are once the pool has been refilled.
	Wanted int `json:"wanted"`
	// PrivateBytes is the memory that the VMMs do not share, most of which is what their guests have written.
	PrivateBytes int64 `json:"privateBytes"`
	// SwappedBytes is more such memory, which is in swap.
	SwappedBytes int64 `json:"swappedBytes"`
}

// Usage returns the present counts.
func (p *Pool) Usage() Usage {
	slots := p.all()
	u := Usage{Idle: len(p.idle), Wanted: p.wantedIdle()}
	u.Busy = max(0, len(slots)-u.Idle)
	for _, s := range slots {
		cost := s.Cost()
		u.PrivateBytes += cost.PrivateBytes
		u.SwappedBytes += cost.SwappedBytes
	}
	return u
}

func (p *Pool) all() []*Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.slots))
}

// Claim returns an unused slot for a VM of a size, to be started through Assign.
// Its VMM is of the given version, or else the current one.
func (p *Pool) Claim(ctx context.Context, size Size, version string) (*Slot, error) {
	program, current, err := p.programOf(ctx, version)
	if err != nil {
		return nil, err
	}
	p.lastSize.Store(&size)
	var s *Slot
	if current {
		s = p.takeIdle(program.Path)
		if s == nil {
			p.addExtra()
		}
	}
	if s == nil {
		if s, err = p.start(ctx, program, size); err != nil {
			return nil, err
		}
	}
	s.Resize(size)
	return s, nil
}

func (p *Pool) start(ctx context.Context, program Program, size Size) (*Slot, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	link, err := p.Network.Reserve()
	if err != nil {
		return nil, err
	}
	s := p.newSlot(ids.Hex(6)+linkSeparator+strconv.Itoa(link), link)
	s.program, s.overheadMiB = program.Path, program.OverheadMiB
	s.limits = limitsOf(size, s.overheadMiB)
	before := p.killedAll.Load()
	if err := s.start(ctx, program); err != nil {
		if s.process != nil {
			select {
			case <-s.process.Exited():
				err = s.exitCause()
			case <-time.After(200 * time.Millisecond):
			}
		}
		s.Kill()
		s.release()
		return nil, fmt.Errorf("start a slot: %w", err)
	}
	p.own(s)
	// A KillAll since then could not see this slot, whose folders may be those of a store that has ended.
	if reason := p.killedAll.Load(); reason != before {
		s.KillBecause(*reason)
		return nil, fmt.Errorf("start a slot: %w: %s", localrpc.ErrUnavailable, *reason)
	}
	return s, nil
}

// own watches a slot until its VM stops, then releases it.
func (p *Pool) own(s *Slot) {
	vm, _ := p.Files.SlotDirs(s.Name)
	s.VMM = p.Driver.VMM(Endpoint{Socket: s.socket(), PID: s.process.PID, VMDir: vm})
	p.mu.Lock()
	p.slots[s.Name] = s
	p.mu.Unlock()
	p.wg.Go(func() {
		defer s.Close()
		select {
		case <-s.process.Exited():
			if s.life.Err() == nil {
				s.end(s.exitCause())
			}
		case <-s.life.Done():
		case <-p.ctx.Done():
		}
		if s.life.Err() == nil { // the pool is closing, and the VM is left running
			s.process.Forget()
			_ = s.ns.Close()
			return
		}
		s.retire()
	})
}

// retire releases a slot whose life has ended. One that still lingers when the pool closes is left for the next process.
func (s *Slot) retire() {
	s.stop()
	if s.lingering.Load() {
		select {
		case <-s.killed:
		case <-s.pool.ctx.Done():
		}
		select {
		case <-s.killed:
		default:
			return
		}
	}
	s.release()
}

// KillAll ends every slot, be it in use, idle or still starting, giving reason as the cause. None of them lingers.
func (p *Pool) KillAll(reason string) {
	p.killedAll.Store(&reason)
	for _, s := range p.all() {
		s.KillBecause(reason)
		s.Kill()
	}
}

// Close releases the idle and stopped slots. Running VMs are left for the next process to adopt.
func (p *Pool) Close() {
	p.stopFilling()
	p.takeIdle("")
	p.cancel()
	p.wg.Wait()
}
