package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/history"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
	"agentenv/vmunit"
)

// StartOptions says how to start a sandbox's VM.
type StartOptions struct {
	Timeout time.Duration
	// FromDisk starts it afresh from its disk, without its memory and processes.
	FromDisk bool
	// Resize, if set, gives a sandbox that is not running another shape, or refuses to.
	Resize func(shape engine.Shape, fromDisk bool) (engine.Shape, error)
	// noWait refuses at once if the host is full.
	noWait bool
	// branch has the commands that go on in the child of a fork.
	branch history.Branch
}

// Create starts a new sandbox from a snapshot, which the caller must hold.
// If ctx has ended by the time it runs, it is killed again, since nobody would learn its ID.
func (m *Manager) Create(ctx context.Context, snapshot string, spec Spec, timeout time.Duration) (_ Sandbox, err error) {
	defer observe("create", "", time.Now(), &err)
	if err := m.Admission.CheckStored(ctx, spec.Team, 0); err != nil {
		return Sandbox{}, err
	}
	return m.create(ctx, snapshot, Sandbox{Spec: spec}, StartOptions{Timeout: timeout})
}

func (m *Manager) create(ctx context.Context, snapshot string, record Sandbox, o StartOptions) (Sandbox, error) {
	if err := m.Registry.begin(); err != nil {
		return Sandbox{}, err
	}
	defer m.Registry.work.Done()
	if err := m.Index.checkFootprint(&record.Spec); err != nil {
		return Sandbox{}, err
	}
	record.ID, record.AccessToken, record.Start = ids.New(), ids.Hex(32), snapshot
	if record.Ingress.Private {
		record.TrafficToken = ids.Hex(32)
	}
	e := newLockedEntry(record)
	defer e.unlock()
	m.History.Start(record.ID, o.branch)
	if err := m.start(ctx, e, create, Origin{Snapshot: snapshot}, o); err != nil {
		m.History.Release(record.ID)
		return Sandbox{}, err
	}
	if ctx.Err() != nil {
		return Sandbox{}, errors.Join(context.Cause(ctx), m.Registry.remove(e, "killed, because its client had left"))
	}
	return e.record, nil
}

// start gives a sandbox a VM, in place of any that it has.
// A crash before the commit leaves a slot that no record names, which the next process kills.
func (m *Manager) start(ctx context.Context, e *entry, ev event, from Origin, o StartOptions) error {
	s := e.record
	shape := *cmp.Or(from.Shape, &s.Shape)
	if o.Resize != nil {
		var err error
		if shape, err = o.Resize(shape, o.FromDisk || s.Pause.DiskOnly); err != nil {
			return refusedSize{err}
		}
	}
	if err := m.Peers.MayStart(s); err != nil {
		return err
	}
	request := admission.Request{Team: s.Team, Load: shape.Load(), NoWait: o.noWait}
	if e.vm != nil {
		request.Replaces = s.Load()
	}
	grant, err := m.Admission.Admit(ctx, request)
	if err != nil {
		return err
	}
	if ev == rollBack {
		s.Rollbacks++
	}
	launched, err := m.Launcher.Launch(ctx, engine.LaunchOptions{Shape: shape, FromDisk: o.FromDisk, RestoreOptions: engine.RestoreOptions{
		Description: "agentenv sandbox " + s.ID, Sandbox: s.ID, Team: s.Team, Snapshot: from.Snapshot, Env: s.guestEnv(), WasUnresponsive: from.Unresponsive,
		Egress: m.EgressOf(s), Links: m.linksOf(s, false),
	}})
	if err != nil {
		grant.Close()
		return err
	}
	vm := &runningVM{VM: launched, grant: grant}
	defer timing.Begin(ctx, timing.Fsync)()
	err = m.Registry.commit(e, ev, vm, func(s *Sandbox) {
		s.StartedAt = time.Now().UTC()
		s.EndAt = s.StartedAt.Add(o.Timeout)
		s.Pause, s.Reason, s.Saved.Salvaged = PauseInfo{}, "", false
		if ev == rollBack {
			s.Snapshot, s.Saved, s.Rollbacks = from.Snapshot, from.Saved, s.Rollbacks+1
		}
		s.reshape(shape)
		if !o.FromDisk { // the guest in that snapshot has just answered
			s.Saved.Unresponsive = false
		}
	})
	if err != nil {
		vm.end()
	}
	return err
}

// reshape changes the sandbox's shape. What it can go back to keeps the shape that it was saved in.
func (s *Sandbox) reshape(shape engine.Shape) {
	for _, saved := range []*Saved{&s.Saved, &s.Fallback.Saved} {
		if saved.Shape = cmp.Or(saved.Shape, new(s.Shape)); saved.At.IsZero() || reflect.DeepEqual(*saved.Shape, shape) {
			saved.Shape = nil
		}
	}
	s.Shape = shape
}

func (s *Sandbox) guestEnv() map[string]string {
	env := map[string]string{}
	maps.Copy(env, s.Env)
	maps.Copy(env, map[string]string{"E2B_SANDBOX": "true", guest.IDVariable: s.ID, "E2B_TEMPLATE_ID": s.TemplateID})
	return env
}

// Connect resumes a paused sandbox, or extends the deadline of a running one to at least the timeout from now.
// With FromDisk it also starts a lost one whose disk was salvaged.
func (m *Manager) Connect(ctx context.Context, id string, o StartOptions) (s Sandbox, resumed bool, err error) {
	err = m.Registry.withSandbox(ctx, id, func(ctx context.Context, e *entry) error {
		defer func() { s = e.record }()
		resumed = e.record.State != Running
		if o.FromDisk && e.record.Saved.Salvaged {
			return m.start(ctx, e, restart, e.record.lastSaved(), o)
		}
		if _, err := e.record.next(connect); err != nil {
			return err
		}
		if resumed {
			return m.resume(ctx, e, o)
		}
		end := time.Now().UTC().Add(o.Timeout)
		if !end.After(e.record.EndAt) {
			return nil
		}
		return m.Registry.commit(e, connect, e.vm, func(s *Sandbox) { s.EndAt = end })
	})
	return s, resumed, err
}

func (m *Manager) resume(ctx context.Context, e *entry, o StartOptions) (err error) {
	defer observe("resume", e.record.ID, time.Now(), &err)
	from := e.record.lastSaved()
	err = m.start(ctx, e, connect, from, o)
	return e.record.withRemedy(err, from, o)
}

// withRemedy adds, to the error of a start from memory that cannot run, what the user can do instead.
func (s *Sandbox) withRemedy(err error, from Origin, o StartOptions) error {
	if err == nil || o.FromDisk {
		return err
	}
	remedy := "it can start from its disk alone, if you set memory to false"
	switch {
	case from.Unresponsive && (errors.Is(err, engine.ErrUnresponsive) || errors.Is(err, vmunit.ErrStopped)):
		err = ErrPausedUnresponsive
		remedy += ", with only what it had synced"
		if s.Fallback.Snapshot != "" {
			remedy += fmt.Sprintf(", or go back to its state of %s, with POST /sandboxes/%s/rollback", s.Fallback.At.Format(time.RFC3339), s.ID)
		}
	case !errors.Is(err, engine.ErrIncompatible):
		return err
	}
	return fmt.Errorf("sandbox %s cannot be resumed: %w; %s", s.ID, err, remedy)
}
