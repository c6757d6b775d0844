package sandbox

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"agentenv/internal/guest"
	"agentenv/vmunit/network"

	"agentenv/internal/engine"
)

// ResumesOnTraffic reports whether the sandbox is paused and has asked to be resumed by traffic.
// Traffic never starts one from its disk, since the processes that it is meant for would be gone.
func (s *Sandbox) ResumesOnTraffic() bool {
	return s.State == Paused && s.AutoResume != 0 && !s.Pause.DiskOnly
}

// Wake returns a sandbox for traffic. It waits for a pause that is under way, and resumes
// a sandbox that has asked for that, or that was paused without its user asking.
func (m *Manager) Wake(ctx context.Context, id string) (s Sandbox, err error) {
	e, s, _ := m.Registry.lookUp(id)
	if e == nil || !e.pausing.Load() && !s.interrupted(m.BootID) && (s.AutoResume == 0 || s.State == Running) {
		return s, s.missing(id)
	}
	err = m.Registry.withTransition(ctx, id, connect, func(ctx context.Context, e *entry) error {
		defer func() { s = e.record }()
		switch {
		case e.record.interrupted(m.BootID):
			return m.resume(ctx, e, StartOptions{Timeout: e.record.Pause.Remaining})
		case e.record.ResumesOnTraffic():
			return m.resume(ctx, e, StartOptions{Timeout: e.record.AutoResume})
		}
		return nil
	})
	return s, err
}

// Dial connects to a port of a running sandbox. The connection is closed when the sandbox stops.
func (r *Registry) Dial(ctx context.Context, id string, port int) (net.Conn, error) {
	_, s, vm := r.lookUp(id)
	switch {
	case vm == nil:
		return nil, NotFound(id)
	case port == guest.ControlPort:
		return nil, syscall.ECONNREFUSED
	}
	conn, err := vm.Dial(ctx, port)
	if errors.Is(err, syscall.ECONNREFUSED) && !s.Ingress.HideLoopback {
		return guest.DialLoopback(ctx, vm.Dial, port)
	}
	return conn, err
}

// Listen is engine.Listen for a running sandbox.
func (r *Registry) Listen(ctx context.Context, id string, port int) (net.Listener, error) {
	if _, _, vm := r.lookUp(id); vm != nil {
		return engine.Listen(ctx, vm.VM, port)
	}
	return nil, NotFound(id)
}

// Guard is engine.VM.Guard for a sandbox. It does nothing for one that is not running.
func (r *Registry) Guard(ctx context.Context, id string) (_ context.Context, done func()) {
	if _, _, vm := r.lookUp(id); vm != nil {
		vm.usedAt.Store(time.Now().UnixNano())
		return vm.Guard(ctx)
	}
	return ctx, func() {}
}

// SetEgress replaces where a sandbox may send, at once if it is running.
func (m *Manager) SetEgress(ctx context.Context, id string, policy network.Egress) error {
	return m.Registry.withTransition(ctx, id, configure, func(ctx context.Context, e *entry) error {
		changed := e.record
		changed.Egress = policy
		if e.vm != nil && len(policy.Rules) > 0 {
			if err := e.vm.Call(ctx, m.Exits.Trust); err != nil {
				return err
			}
		}
		if e.vm != nil {
			if err := e.vm.SetEgress(m.EgressOf(changed)); err != nil {
				return err
			}
		}
		err := m.Registry.commit(e, configure, e.vm, func(s *Sandbox) { s.Egress = policy })
		if err != nil && e.vm != nil {
			return errors.Join(err, e.vm.SetEgress(m.EgressOf(e.record)))
		}
		return err
	})
}
