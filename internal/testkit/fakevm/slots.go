package fakevm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"time"

	"agentenv/internal/byterange"
	"agentenv/internal/engine"
	"agentenv/internal/testkit/memnet"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// Slots returns the process's VMMs.
func (p *Process) Slots() engine.Slots { return slots{p} }

type slots struct{ *Process }

func (p slots) Probe(context.Context) (i vmunit.Identity, _ error) {
	p.host.locked(func() { i = p.host.identity })
	return i, nil
}

func (p slots) Claim(_ context.Context, _ vmunit.Size, version string) (engine.Slot, error) {
	var claimed *vm
	err := p.do("Claim", func(h *Host) error {
		if version != "" && version != h.identity.Version {
			return vmunit.ErrNoVersion
		}
		h.started++
		claimed = newVM(h, fmt.Sprint("slot", h.started))
		h.vms[claimed.name] = claimed
		return nil
	})
	if claimed == nil {
		return nil, err
	}
	s := p.slotOf(claimed)
	if err != nil {
		s.Kill()
		return nil, err
	}
	return s, nil
}

func (slots) Refill(time.Duration) {}

func (p slots) Find(name string) engine.Slot {
	p.host.mu.Lock()
	defer p.host.mu.Unlock()
	if vm := cmp.Or(p.host.vms[name], p.host.lingering[name]); vm != nil {
		return p.slotOf(vm)
	}
	return nil
}

// slot is a process's handle on a VM. Its life also ends with the process, so that nothing is left waiting.
type slot struct {
	process *Process
	vm      *vm
	life    context.Context
}

func (p *Process) slotOf(vm *vm) *slot {
	life, end := context.WithCancelCause(vm.life)
	context.AfterFunc(p.life, func() { end(ErrCrashed) })
	return &slot{p, vm, life}
}

func (s *slot) do(step string, fn func(*vm) error) error {
	return s.process.do(step, func(*Host) error {
		if err := context.Cause(s.vm.life); err != nil {
			return err
		}
		return fn(s.vm)
	})
}

func (s *slot) Name() string              { return s.vm.name }
func (s *slot) Life() context.Context     { return s.life }
func (s *slot) Released() <-chan struct{} { return s.life.Done() }
func (s *slot) Close()                    {}
func (s *slot) Linger()                   { s.process.host.locked(func() { s.vm.lingers = true }) }

func (s *slot) Kill() {
	s.KillBecause("killed")
	s.process.host.locked(func() {
		if s.process.life.Err() == nil {
			delete(s.process.host.lingering, s.vm.name)
		}
	})
}

func (s *slot) PacketsRead() (count uint64) {
	s.process.host.locked(func() { count = s.vm.packets })
	return count
}

func (s *slot) KillBecause(reason string) {
	if s.process.life.Err() == nil {
		s.vm.kill(fmt.Errorf("%w: %s", vmunit.ErrStopped, reason))
	}
}

func (s *slot) Explain(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(context.Cause(s.life), err)
}

func (s *slot) Assign(_ context.Context, _ string, start func() error) error { return start() }

func (s *slot) Resize(vmunit.Size) {}

func (s *slot) Cost() (c vmunit.Cost) {
	s.process.host.locked(func() { c.PrivateBytes = s.vm.state.AllocatedMiB << 20 })
	return c
}

func (*slot) SetCPUWeight(context.Context, int) error { return nil }
func (*slot) OpenMemory() (engine.Memory, error)      { return nil, vmunit.ErrNotMapped }
func (*slot) Drop(byterange.Set) error                { return vmunit.ErrNotMapped }
func (*slot) Sleep(context.Context) error             { return vmunit.ErrNotMapped }

func (s *slot) SetEgress(e network.Egress) error {
	return s.do("SetEgress", func(vm *vm) error { vm.egress = e; return nil })
}

func (s *slot) ListenAtGateway(port int) (net.Listener, error) {
	l := memnet.Listen()
	return l, s.do("ListenAtGateway", func(vm *vm) error { vm.gateway[port] = l; return nil })
}

func (s *slot) Boot(context.Context, vmunit.Size, vmunit.Kernel) error {
	return s.do("Boot", func(vm *vm) error { vm.run(); return nil })
}

func (s *slot) Load(context.Context, vmunit.Size) error {
	return s.do("Load", func(vm *vm) error {
		if vm.base == nil {
			return errors.New("there is no state to load")
		}
		vm.state, vm.memory = vm.base.State.clone(), maps.Clone(vm.base.Memory)
		vm.run()
		return nil
	})
}

func (s *slot) LoadPatched(context.Context, vmunit.Size, vmunit.Patch) (time.Duration, error) {
	return 0, vmunit.ErrPatch
}

func (s *slot) Pause(context.Context) error {
	return s.do("Pause", func(vm *vm) error { vm.paused = true; return nil })
}

func (s *slot) Resume(context.Context) error {
	return s.do("Resume", func(vm *vm) error { vm.paused = false; vm.changed.Broadcast(); return nil })
}

// Save clears the dirty marks as Firecracker does, so a capture that is not committed loses its changes.
func (s *slot) Save(_ context.Context, full bool) error {
	return s.do("Save", func(vm *vm) error {
		if !vm.paused || !vm.capturing {
			return errors.New("a save needs a paused VM and an open capture")
		}
		vm.saved = &snapshot{State: vm.state.clone(), Memory: map[string]string{}}
		for name, content := range vm.memory {
			if full || vm.dirty[name] {
				vm.saved.Memory[name] = content
			}
		}
		clear(vm.dirty)
		return nil
	})
}

func (s *slot) Dial(ctx context.Context, port int) (net.Conn, error) {
	var server *memnet.Server
	var halted bool
	if err := s.do("Dial", func(vm *vm) error {
		server, halted = vm.servers[port], vm.state.Halted
		vm.packets += 2 // a SYN, and its repeat
		return nil
	}); err != nil {
		return nil, err
	}
	if !halted {
		return server.Dial(ctx)
	}
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-s.life.Done():
		return nil, context.Cause(s.life)
	}
}
