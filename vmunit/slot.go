package vmunit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/vmunit/network"
)

// ErrStopped means that the slot's VM has been killed or has exited.
var ErrStopped = errors.New("the VM has stopped")

// Slot is one VMM with its files and network.
type Slot struct {
	VMM
	Name string

	pool        *Pool
	link        int
	program     string // the VMM's path; empty in an adopted slot
	overheadMiB int
	// limits are those that the unit has, and wanted those that the claim needs.
	limits, wanted limits
	process        *Process
	ns             *network.Namespace
	// life ends, with the reason as its cause, when the VMM is killed or exits.
	life     context.Context
	end      context.CancelCauseFunc
	released chan struct{}
	// lingering is set by Linger, and killed is closed by Kill.
	lingering atomic.Bool
	killed    chan struct{}
	killOnce  sync.Once

	lastCost atomic.Pointer[Cost]

	description atomic.Pointer[string]
	describing  sync.Mutex

	mu    sync.Mutex
	conns map[*conn]struct{} // nil once the VM has stopped
}

// Life is a context that ends when the VM does. Its cause says why.
func (s *Slot) Life() context.Context { return s.life }

// Kill ends the VM and its connections at once. The rest is cleaned up in the background.
func (s *Slot) Kill() {
	s.end(ErrStopped)
	s.stop()
	s.killOnce.Do(func() { close(s.killed) })
}

// Linger keeps the slot's files after its VM has ended until Kill is called, so that its disk can be saved.
func (s *Slot) Linger() { s.lingering.Store(true) }

// KillBecause ends the VM like Kill, with a reason for those who watch Life. A slot that lingers goes on doing so.
func (s *Slot) KillBecause(reason string) {
	s.end(fmt.Errorf("%w: %s", ErrStopped, reason))
	s.stop()
}

// Released is closed when nothing is left of the slot.
func (s *Slot) Released() <-chan struct{} { return s.released }

// Explain replaces the error of a call that failed because the VMM died with the reason for that.
func (s *Slot) Explain(err error) error {
	if err == nil || errors.Is(err, ErrPatch) {
		return err
	}
	// A dying process closes its sockets a moment before it is seen to have exited.
	select {
	case <-s.life.Done():
		return context.Cause(s.life)
	case <-time.After(200 * time.Millisecond):
		return err
	}
}

// PacketsRead counts the packets that the VMM has taken for its guest.
func (s *Slot) PacketsRead() uint64 { return s.ns.PacketsRead() }

// SetEgress replaces the policy on where the guest may send.
func (s *Slot) SetEgress(e network.Egress) error {
	if err := s.pool.Network.SetEgress(s.ns, e); err != nil {
		return fmt.Errorf("set the egress rules: %w", err)
	}
	return nil
}

// ListenAtGateway accepts the guest's connections to a port of its gateway. The caller must close the result when the VM ends.
func (s *Slot) ListenAtGateway(port int) (net.Listener, error) { return s.ns.Listen(port) }

// Dial connects to a port of the guest. The connection is closed when the VM stops.
func (s *Slot) Dial(ctx context.Context, port int) (net.Conn, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life, func() { cancel(context.Cause(s.life)) })()
	raw, err := s.ns.Dial(ctx, port)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conns == nil {
		if err == nil {
			_ = raw.Close()
		}
		return nil, context.Cause(s.life)
	}
	if err != nil {
		return nil, err
	}
	c := &conn{TCPConn: raw.(*net.TCPConn), slot: s}
	s.conns[c] = struct{}{}
	return c, nil
}

type conn struct {
	*net.TCPConn
	slot *Slot
}

func (c *conn) Close() error {
	c.slot.mu.Lock()
	delete(c.slot.conns, c)
	c.slot.mu.Unlock()
	return c.TCPConn.Close()
}

func (s *Slot) closeConns() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		// A socket that waited to send its last bytes would keep the namespace alive.
		_ = c.SetLinger(0)
		_ = c.TCPConn.Close()
	}
	s.conns = nil
}

func (s *Slot) dir() string    { return filepath.Join(s.pool.Dir, s.Name) }
func (s *Slot) socket() string { return filepath.Join(s.dir(), SocketPath) }

func (s *Slot) start(ctx context.Context, program Program) error {
	p := s.pool
	vm, images := p.Files.SlotDirs(s.Name)
	sockets := filepath.Dir(s.socket())
	spec := unitSpec{
		Name: s.Name, Dir: s.dir(), Link: s.link, Program: program, Limits: s.limits, Output: Endpoint{VMDir: vm}.HostPath(ConsolePath),
		Binds: append(programBinds(program),
			bind{vm, vmDir, false}, bind{images, imagesDir, true}, bind{p.KernelsDir, kernelsDir, true}, bind{sockets, socketDir, false}),
	}
	// The sockets' folder is open to all because the VMM's user is not known yet. Only root can enter the pool's folder above it.
	if err := errors.Join(
		os.MkdirAll(spec.root(), 0o755), os.Chmod(spec.root(), 0o755), os.Mkdir(sockets, 0o700), os.Chmod(sockets, 0o777),
	); err != nil {
		return err
	}
	if err := p.Files.OpenSlot(ctx, s.Name); err != nil {
		return err
	}
	process, uid, gid, err := p.Supervisor.startVM(ctx, spec)
	if err != nil {
		return err
	}
	s.process = process
	if s.ns, err = network.OpenNamespace(process.PID); err != nil {
		return err
	}
	if err := p.Network.Connect(s.link, s.ns, uid, gid); err != nil {
		return err
	}
	return awaitSocket(ctx, s.socket(), process)
}

func (s *Slot) stop() {
	if s.process != nil {
		s.process.Signal(syscall.SIGKILL)
	}
	s.closeConns()
}
