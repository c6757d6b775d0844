package service

import (
	"context"
	"maps"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// Sandboxes has the operations that involve both a sandbox and a template.
type Sandboxes struct {
	Manager  *sandbox.Manager
	Resolver *Resolver
}

// Create starts a sandbox on this host from a template or an image.
// complete sees the spec that the template gives, and may add to it or refuse it.
func (s *Sandboxes) Create(ctx context.Context, who auth.Caller, reference string, want Want, timeout time.Duration, complete func(*sandbox.Spec) error) (sandbox.Sandbox, error) {
	var asked sandbox.Spec
	if err := complete(&asked); err != nil { // a bad option is refused before what may be a long pull
		return sandbox.Sandbox{}, err
	}
	// An init that starts for this create serves later ones too, so it has no identity, and no header rules.
	asked.Team, asked.Egress.Rules = who.Team, nil
	want.Env, want.Egress = asked.Env, s.Manager.EgressOf(sandbox.Sandbox{Spec: asked})
	t, held, err := s.Resolver.Resolve(ctx, who, reference, want)
	if err != nil {
		return sandbox.Sandbox{}, err
	}
	defer held.Hold.Close()
	spec := sandbox.Spec{Team: who.Team, TemplateID: t.ID, Alias: t.Name, Shape: held.Shape, Env: maps.Clone(held.Env)}
	if err := complete(&spec); err != nil {
		return sandbox.Sandbox{}, err
	}
	return s.Manager.Create(ctx, held.Snapshot, spec, timeout)
}

// Connect is like sandbox.Manager.Connect, and gives a sandbox that it starts a size. Zeros in that mean no change.
func (s *Sandboxes) Connect(ctx context.Context, id string, size templates.Size, o sandbox.StartOptions) (_ sandbox.Sandbox, resumed bool, err error) {
	o.Resize = func(shape engine.Shape, fromDisk bool) (engine.Shape, error) {
		if fromDisk {
			return size.ResizeFromDisk(shape)
		}
		return size.Resize(shape)
	}
	return s.Manager.Connect(ctx, id, o)
}

// teamOf returns a caller that stands for a sandbox's team, whoever has asked.
func (s *Sandboxes) teamOf(id string) auth.Caller {
	record, _ := s.Manager.Registry.Record(id)
	return auth.Caller{Team: record.Team}
}

// Snapshot makes a template of a sandbox, which goes on. The new build is the template's last.
func (s *Sandboxes) Snapshot(ctx context.Context, id, reference string, o sandbox.CaptureOptions, labels sandbox.Labels) (t templates.Template, err error) {
	team := s.teamOf(id)
	if team.Team == "" {
		return t, sandbox.NotFound(id)
	}
	name := templates.SplitName(team, "")
	if reference != "" {
		if name, err = templates.ParseName(team, reference); err != nil {
			return t, err
		}
	}
	metadata, err := labels.Apply(nil)
	if err != nil {
		return t, err
	}
	err = s.Manager.Snapshot(ctx, id, o, func(source sandbox.Sandbox, snapshot string) (err error) {
		b := templates.Build{Snapshot: snapshot, Shape: source.Shape, SandboxID: source.ID, Env: source.Env, Metadata: metadata}
		t, err = s.Resolver.Maker.Add(context.WithoutCancel(ctx), name, b)
		return err
	})
	return t, err
}

// RollBack is like sandbox.Manager.RollBack, to the template or snapshot that a reference names, if there is one.
func (s *Sandboxes) RollBack(ctx context.Context, id, reference string, o sandbox.StartOptions, defaultTimeout time.Duration) (sandbox.Sandbox, error) {
	var to sandbox.Origin
	if reference != "" {
		_, held, err := s.Resolver.ofTemplate(ctx, s.teamOf(id), reference)
		if err != nil {
			return sandbox.Sandbox{}, err
		}
		defer held.Hold.Close()
		to = sandbox.Origin{Snapshot: held.Snapshot, Saved: sandbox.Saved{At: held.CreatedAt, Shape: &held.Shape}}
	}
	return s.Manager.RollBack(ctx, id, to, o, defaultTimeout)
}
