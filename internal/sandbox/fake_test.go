package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/records"
	"agentenv/vmunit/network"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

var errInjected = errors.New("injected failure")

// fakeEngine stands in for VMs. Each call yields for a random while and may fail, and it reports misuse to the test.
type fakeEngine struct {
	t         *testing.T
	collector *Collector

	mu       sync.Mutex
	random   *rand.Rand
	failures int // per hundred calls
	vms      []*fakeVM
	synced   map[string]bool // by snapshot, of those that exist
	warmed   []string
	halted   map[string]bool // the snapshots of halted guests
	// gate, if set, is called inside each capture.
	gate func()
	// guestLimit is how long a capture waits for a guest that does not answer.
	guestLimit time.Duration
}

type fakeVM struct {
	engine  *fakeEngine
	name    string
	life    context.Context
	end     context.CancelCauseFunc
	from    string
	private int64
	// These are guarded by engine.mu. Neither a busy guest nor a halted one answers, but a busy one does after a restore.
	stopped, busy, halted bool
}

func (f *fakeEngine) step() error {
	f.mu.Lock()
	yields, fail := f.random.IntN(30), f.random.IntN(100) < f.failures
	f.mu.Unlock()
	for range yields {
		runtime.Gosched()
	}
	if fail {
		return errInjected
	}
	return nil
}

func (f *fakeEngine) launch(_ context.Context, l launch) (machine, error) {
	if err := f.step(); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, exists := f.synced[l.Snapshot]; !exists || f.collector.Holders(l.Snapshot) == 0 {
		f.t.Errorf("restored from %s, which does not exist or could have been collected", l.Snapshot)
	}
	if f.halted[l.Snapshot] && !l.fromDisk {
		return nil, ErrUnresponsive
	}
	vm := &fakeVM{engine: f, from: l.Snapshot, name: fmt.Sprint("slot", len(f.vms))}
	vm.life, vm.end = context.WithCancelCause(context.Background())
	f.vms = append(f.vms, vm)
	return vm, nil
}

func (f *fakeEngine) alive() []*fakeVM {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(f.vms), func(vm *fakeVM) bool { return vm.life.Err() != nil })
}

func (f *fakeEngine) adopt(slot string) (machine, error) {
	for _, vm := range f.alive() {
		if vm.name == slot {
			return vm, nil
		}
	}
	return nil, errEndedUnseen
}

func (f *fakeEngine) Sync(_ context.Context, snapshot string) error {
	if err := f.step(); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.synced[snapshot] = true
	return nil
}

func (f *fakeEngine) warm(_ context.Context, snapshot string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.warmed = append(f.warmed, snapshot)
	return nil
}

func (vm *fakeVM) Name() string              { return vm.name }
func (vm *fakeVM) Life() context.Context     { return vm.life }
func (vm *fakeVM) Released() <-chan struct{} { return vm.life.Done() }
func (vm *fakeVM) Kill()                     { vm.end(errors.New("killed")) }

func (*fakeVM) Dial(context.Context, int) (net.Conn, error) { return nil, errors.ErrUnsupported }

func (*fakeVM) Console(context.Context) []guest.LogLine { return nil }

func (vm *fakeVM) PrivateBytes() int64 { return vm.private }

func (*fakeVM) SetEgress(network.Egress) error { return nil }

func (*fakeVM) Activity(context.Context, guest.ActivityQuery) (guest.Activity, error) {
	return guest.Activity{}, errors.ErrUnsupported
}

func (vm *fakeVM) Capture(_ context.Context, c Capture) (bool, error) {
	f := vm.engine
	f.mu.Lock()
	if vm.stopped {
		f.t.Errorf("%s was captured while another capture had it stopped", vm.name)
	}
	vm.stopped = true
	gate, silent := f.gate, vm.busy || vm.halted
	f.mu.Unlock()
	if silent {
		time.Sleep(f.guestLimit)
	} else if c.answered != nil {
		c.answered()
	}
	if gate != nil {
		gate()
	}
	if err := errors.Join(f.step(), context.Cause(vm.life)); err != nil {
		return false, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if silent && !c.EvenIfSilent {
		return true, ErrUnresponsive
	}
	f.synced[c.Snapshot], f.halted[c.Snapshot] = false, vm.halted
	return silent, nil
}

func (vm *fakeVM) Continue(context.Context) error {
	vm.engine.mu.Lock()
	defer vm.engine.mu.Unlock()
	vm.stopped = false
	return context.Cause(vm.life)
}

const template = "template"

// world is a manager on fake VMs and real records.
type world struct {
	*Manager
	t    *testing.T
	fake *fakeEngine
	db   *records.DB
}

func newWorld(t *testing.T, seed uint64, maxRunning int) *world {
	// In memory where possible: these tests write thousands of records.
	dir, err := os.MkdirTemp("/dev/shm", "agentenv-test-")
	if err != nil {
		dir = t.TempDir()
	}
	db, err := records.Open(filepath.Join(dir, "records.db"))
	if err != nil {
		t.Fatal(err)
	}
	w := &world{t: t, db: db, fake: &fakeEngine{t: t, random: rand.New(rand.NewPCG(seed, 1)), synced: map[string]bool{template: true}, halted: map[string]bool{}}}
	w.open(maxRunning)
	t.Cleanup(func() { w.Close(); _ = db.Close(); _ = os.RemoveAll(dir) })
	return w
}

func (w *world) open(maxRunning int) {
	w.fake.collector = NewCollector(nil, nil)
	w.fake.collector.Hold(template)
	var err error
	if w.Manager, err = open(w.db, w.fake, w.fake.collector, Limits{MaxRunning: maxRunning}); err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) restart() {
	w.Close()
	w.open(w.admission.MaxRunning)
}

func (w *world) mustCreate(spec Spec) Sandbox {
	w.t.Helper()
	s, err := w.Create(w.t.Context(), template, spec, time.Hour)
	if err != nil {
		w.t.Fatal(err)
	}
	return s
}

func (w *world) state(id string) State {
	_, record, _ := w.lookUp(id)
	return record.State
}

// vmOf returns the VM of a running sandbox.
func (w *world) vmOf(id string) *fakeVM {
	_, _, vm := w.lookUp(id)
	return vm.(*fakeVM)
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) await(what string, done func() bool) {
	w.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatal("gave up waiting until ", what)
		}
	}
}
