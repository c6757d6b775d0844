package sandbox

import (
	"context"
	"errors"
	"net"
	"syscall"

	"agentenv/internal/guest"
	"agentenv/vmunit/network"
)

// Wake returns a sandbox for traffic, first resuming it if it is paused and asked for that, or never asked to be paused.
// Traffic never starts one from its disk, since the processes that it is meant for would be gone.
func (m *Manager) Wake(ctx context.Context, id string) (s Sandbox, err error) {
	e, s, _ := m.lookUp(id)
	if e == nil || !e.pausing.Load() && !s.interrupted() && (s.AutoResume == 0 || s.State == Running) {
		return s, s.missing(id)
	}
	err = m.on(ctx, id, connect, func(ctx context.Context, e *entry) (err error) {
		switch s := e.record; {
		case s.interrupted():
			err = m.resume(ctx, e, ConnectOptions{Timeout: s.Pause.Remaining})
		case s.State == Paused && s.AutoResume != 0 && !s.Pause.DiskOnly:
			err = m.resume(ctx, e, ConnectOptions{Timeout: s.AutoResume})
		}
		s = e.record
		return err
	})
	return s, err
}

// Dial connects to a port of a running sandbox. The connection is closed when the sandbox stops.
func (m *Manager) Dial(ctx context.Context, id string, port int) (net.Conn, error) {
	_, s, vm := m.lookUp(id)
	switch {
	case vm == nil:
		return nil, Sandbox{}.missing(id)
	case port == guest.ControlPort:
		return nil, syscall.ECONNREFUSED
	}
	conn, err := vm.Dial(ctx, port)
	if errors.Is(err, syscall.ECONNREFUSED) && !s.Ingress.HideLoopback {
		return guest.DialLoopback(ctx, vm.Dial, port)
	}
	return conn, err
}

// SetEgress replaces where a sandbox may send, at once if it is running.
func (m *Manager) SetEgress(ctx context.Context, id string, policy network.Egress) error {
	return m.on(ctx, id, configure, func(_ context.Context, e *entry) error {
		if e.vm != nil {
			if err := e.vm.SetEgress(policy); err != nil {
				return err
			}
		}
		err := m.commit(e, configure, e.vm, func(s *Sandbox) { s.Egress = policy })
		if err != nil && e.vm != nil {
			err = errors.Join(err, e.vm.SetEgress(e.record.Egress))
		}
		return err
	})
}
