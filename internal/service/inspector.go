package service

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/placement"
	"agentenv/internal/diff"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
)

// ErrNoStart means that the state in which a sandbox began is neither on its node nor in the bucket.
var ErrNoStart = errors.New("the state that it started from is no longer stored")

// Inspector reads the files of sandboxes and snapshots, and changes none of them.
type Inspector struct {
	Manager   *sandbox.Manager
	Resolver  *Resolver
	Directory Directory
	// These two are nil on a host that is not in a cluster.
	Placer *placement.Placer
	Peers  *cluster.Client
}

// Files is a guest whose agent can be asked about its files: that of a running sandbox, or else a throwaway copy.
type Files struct {
	Agent *guest.Client
	// Image is the ID of the image below them.
	Image string
	Shape engine.Shape
	// Close must be called.
	Close func()

	dial guest.Dialer
}

// DialControl connects to the agent's control port.
func (f *Files) DialControl(ctx context.Context) (net.Conn, error) {
	return f.dial(ctx, guest.ControlPort)
}

func (i *Inspector) filesOf(ctx context.Context, vm *engine.VM, shape engine.Shape, done func()) (*Files, error) {
	image, err := i.Manager.Launcher.Engine.ImageOf(ctx, vm.Name(), "")
	if err != nil {
		done()
		return nil, err
	}
	return &Files{Agent: vm.Agent(), Image: image, Shape: shape, Close: done, dial: vm.Dial}, nil
}

// ofSnapshot takes one that the caller holds. Its VM counts against the team's quota for the moment that it runs.
func (i *Inspector) ofSnapshot(ctx context.Context, team, snapshot string, shape engine.Shape) (*Files, error) {
	grant, err := i.Manager.Admission.Admit(ctx, admission.Request{Team: team, Load: shape.Load()})
	if err != nil {
		return nil, err
	}
	vm, err := i.Manager.Launcher.Inspect(ctx, team, snapshot, shape)
	if err != nil {
		grant.Close()
		return nil, err
	}
	return i.filesOf(ctx, vm, shape, func() { vm.Kill(); grant.Close() })
}

// OfSandbox opens a sandbox of this node. A paused or lost one is read as it was last saved, and stays as it is.
func (i *Inspector) OfSandbox(ctx context.Context, id string) (*Files, error) {
	return i.ofSandbox(ctx, id, false)
}

// OfStillSandbox is OfSandbox for files that are all of one moment. A running sandbox is captured, and goes on.
func (i *Inspector) OfStillSandbox(ctx context.Context, id string) (*Files, error) {
	return i.ofSandbox(ctx, id, true)
}

func (i *Inspector) ofSandbox(ctx context.Context, id string, still bool) (*Files, error) {
	s, vm, saved, err := i.Manager.Present(ctx, id, still)
	if err != nil {
		return nil, err
	}
	defer saved.Close()
	if vm != nil {
		return i.filesOf(ctx, vm, s.Shape, func() {})
	}
	return i.ofSnapshot(ctx, s.Team, saved.ID(), s.Shape)
}

// OfTemplate opens a template or a snapshot.
func (i *Inspector) OfTemplate(ctx context.Context, who auth.Caller, reference string) (*Files, error) {
	_, held, err := i.Resolver.ofTemplate(ctx, who, reference)
	if err != nil {
		return nil, err
	}
	defer held.Hold.Close()
	return i.ofSnapshot(ctx, who.Team, held.Snapshot, held.Shape)
}

func (i *Inspector) ofStart(ctx context.Context, s sandbox.Sandbox) (*Files, error) {
	defer i.Manager.Holds.Revive(s.Start).Close()
	missing := fmt.Errorf("sandbox %s cannot be compared with its start: %w; name a sandbox, a snapshot or a template to compare it with", s.ID, ErrNoStart)
	if s.Start == "" {
		return nil, missing
	}
	platform, err := i.Manager.Launcher.Engine.Describe(ctx, s.Start)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, missing
	} else if err != nil {
		return nil, err
	}
	shape := s.Shape
	if !shape.Resizable() { // a start from the disk may have changed its size since
		shape.VCPUs, shape.MemoryMiB = platform.VCPUs, platform.MemoryMiB
	}
	return i.ofSnapshot(ctx, s.Team, s.Start, shape)
}

// ImageOf returns the image of a sandbox of this node, without starting anything.
func (i *Inspector) ImageOf(ctx context.Context, id string) (string, error) {
	s, found := i.Manager.Registry.Record(id)
	if !found || s.Slot == "" && s.Snapshot == "" {
		return "", sandbox.NotFound(id)
	}
	return i.Manager.Launcher.Engine.ImageOf(ctx, s.Slot, s.Snapshot)
}

// ofAnySandbox opens a sandbox of any node. Another node keeps its own open for as long as the connection lasts.
func (i *Inspector) ofAnySandbox(ctx context.Context, id string) (*Files, error) {
	if _, here := i.Manager.Registry.Record(id); here || i.Placer == nil {
		return i.OfSandbox(ctx, id)
	}
	owner, orphan, err := i.Placer.Route(id, placement.Look)
	if err != nil {
		return nil, err
	} else if orphan {
		return nil, localrpc.Outage("the node of sandbox %s is lost; resume the sandbox or roll it back first", id)
	}
	files := new(Files)
	if err := i.Peers.Call(ctx, owner.Peer, cluster.CallImage, id, &files.Image); err != nil {
		return nil, err
	}
	files.Agent = guest.NewClient(func(ctx context.Context, _ int) (net.Conn, error) {
		return i.Peers.Upgrade(ctx, owner.Peer, cluster.CallFiles, id)
	})
	files.Close = files.Agent.Close
	return files, nil
}

// DiffOptions says what to compare a sandbox with.
type DiffOptions struct {
	// Against is a sandbox, a snapshot or a template. Without it, the sandbox is compared with itself at its create or fork.
	Against string
	// Under is the clean and absolute path to which the comparison keeps.
	Under string
	Patch bool
}

// Diff returns what a sandbox of this node has that the other side lacks, and the other way round. With Patch it has a patch for each change.
func (i *Inspector) Diff(ctx context.Context, who auth.Caller, id string, o DiffOptions) (changes []diff.Change, patches []diff.Patch, err error) {
	to, err := i.OfSandbox(ctx, id)
	if err != nil {
		return nil, nil, err
	}
	defer to.Close()
	s, _ := i.Manager.Registry.Record(id)
	var from *Files
	switch other, _ := i.Directory.Get(o.Against); {
	case o.Against == "":
		from, err = i.ofStart(ctx, s)
	case other.Team != "" && who.Owns(other.Team):
		from, err = i.ofAnySandbox(ctx, other.ID)
	default:
		from, err = i.OfTemplate(ctx, auth.Caller{Team: s.Team}, o.Against)
	}
	if err != nil {
		return nil, nil, err
	}
	defer from.Close()
	if from.Image != to.Image {
		return nil, nil, fmt.Errorf("%w: the two come from different images, and only changes to the same image can be compared", fs.ErrInvalid)
	}
	if changes, err = diff.Compare(ctx, from.Agent, to.Agent, o.Under); err != nil || !o.Patch {
		return changes, nil, err
	}
	patches, err = diff.Patches(ctx, from.Agent, to.Agent, changes, o.Under)
	return changes, patches, err
}
