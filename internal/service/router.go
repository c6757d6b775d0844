package service

import (
	"cmp"
	"context"
	"errors"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/ownership"
	"agentenv/internal/cluster/placement"
	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// A request waits up to rerouteTime for a node that is restarting, or for a sandbox that is moving.
const rerouteTime, reroutePause = 30 * time.Second, 100 * time.Millisecond

// Router decides which node of a cluster carries out a request. Any node can be the gateway that received it.
type Router struct {
	View      *cluster.View
	Session   *membership.Session
	Placer    *placement.Placer
	Owner     *ownership.Owner
	Directory Directory
	Resolver  *Resolver
}

// Request is something that one node has to do.
type Request struct {
	// Forwarded says that another node has already chosen this one.
	Forwarded bool
	// Here carries the request out on this node, and There has another node do so.
	Here  func(context.Context) error
	There func(cluster.Peer) error
}

// dispatch runs a request where choose says, and tries again while that is safe and may help.
// It tells choose whether another node's choice of this one still stands.
func (r *Router) dispatch(ctx context.Context, req Request, choose func(chosen bool) (placement.Target, error)) error {
	try := func(first bool) error {
		target, err := choose(first && req.Forwarded)
		if err != nil {
			return err
		}
		defer target.Done()
		if target.Self {
			return req.Here(ctx)
		}
		return req.There(target.Peer)
	}
	for deadline, first := time.Now().Add(rerouteTime), true; ; first = false {
		err := try(first)
		retry := errors.Is(err, cluster.ErrUnreached) || errors.Is(err, sandbox.ErrMoved)
		if !retry || time.Now().After(deadline) || ctx.Err() != nil {
			return err
		}
		if !first {
			time.Sleep(reroutePause)
		}
		_ = r.View.Sync()
	}
}

// Create runs a create on the node that suits it best. It fails at once for a template that does not exist.
func (r *Router) Create(ctx context.Context, who auth.Caller, reference string, size templates.Size, req Request) error {
	need := placement.Need{Template: reference, Load: size.Or(r.Resolver.DefaultSize).Shape(guest.Root{}).Load()}
	if !imagecache.NamesRegistry(reference) {
		t, held, err := r.Resolver.Catalog.Resolve(who, reference)
		if err != nil {
			return err
		}
		held.Hold.Close()
		load := size.Or(templates.SizeOf(held.Shape)).Shape(held.Root).Load()
		// Any node can make a template that is only an image again, at little cost.
		need = placement.Need{Load: load, Snapshot: held.Snapshot, Template: t.Name, AnyVMM: held.Image != ""}
	}
	return r.dispatch(ctx, req, func(bool) (placement.Target, error) { return r.Placer.Place(need) })
}

// ByName runs a request on the node that a name falls to, so that all requests with that name meet there.
func (r *Router) ByName(ctx context.Context, name string, req Request) error {
	return r.byName(ctx, name, (*cluster.Node).Alive, req)
}

func (r *Router) byName(ctx context.Context, name string, eligible func(*cluster.Node) bool, req Request) error {
	return r.dispatch(ctx, req, func(chosen bool) (placement.Target, error) {
		if chosen {
			return placement.Here, nil
		}
		return r.Placer.ByName(name, eligible)
	})
}

// ToOpenNode is ByName among the nodes that take new work.
func (r *Router) ToOpenNode(ctx context.Context, name string, req Request) error {
	return r.byName(ctx, name, (*cluster.Node).Open, req)
}

// ToPeer runs a request on the node that find returns, such as a volume's home.
func (r *Router) ToPeer(ctx context.Context, find func() (cluster.Peer, error), req Request) error {
	return r.dispatch(ctx, req, func(bool) (placement.Target, error) {
		peer, err := find()
		return placement.Target{Peer: peer}, err
	})
}

// ToOwner runs a request about a sandbox on its owner, or on the node that becomes its owner for it.
func (r *Router) ToOwner(ctx context.Context, id string, intent placement.Intent, req Request) error {
	here := req.Here
	req.Here = func(ctx context.Context) error { return r.retryIfMoved(id, here(ctx)) }
	return r.dispatch(ctx, req, func(chosen bool) (placement.Target, error) { return r.locate(ctx, id, intent, chosen) })
}

// CheckRollback refuses to roll a lost sandbox back to its last save if it has none. It must come before
// ToOwner, since a takeover would end a VM that could yet come back with its node.
func (r *Router) CheckRollback(id string) error {
	if s, _ := r.Directory.Get(id); s.State == sandbox.Lost && s.RollbackTarget().Snapshot == "" {
		return sandbox.NothingSaved(id)
	}
	return nil
}

// Kill is the Here of a kill, which needs no takeover if the sandbox's node is lost.
func (r *Router) Kill(ctx context.Context, id string) error {
	if !r.has(id) {
		s, _ := r.Directory.Get(id)
		err := r.Owner.Discard(id)
		if err == nil {
			r.Owner.Manager.History.End(s.Ending("killed"))
		}
		return err
	}
	return r.Owner.Manager.Kill(ctx, id)
}

func (r *Router) has(id string) bool {
	_, here := r.Owner.Manager.Registry.Record(id)
	return here
}

// locate returns the node for a sandbox. If that is this one, it now has the sandbox, unless the intent is only to look at an orphan.
func (r *Router) locate(ctx context.Context, id string, intent placement.Intent, chosen bool) (placement.Target, error) {
	if chosen && intent != placement.Look {
		return placement.Here, r.Owner.Take(ctx, id)
	}
	target, orphan, err := r.Placer.Route(id, intent)
	if orphan || err != nil {
		return placement.Here, err
	}
	if target.Self {
		if err := r.Owner.Take(ctx, id); err != nil {
			target.Done()
			return placement.Here, err
		}
	}
	return target, nil
}

// retryIfMoved turns the failure to find a sandbox that has just left this node into one that is tried again.
func (r *Router) retryIfMoved(id string, err error) error {
	if errors.Is(err, sandbox.ErrNotFound) && !r.has(id) && r.View.Sync() == nil {
		if _, missing := r.Directory.Get(id); missing == nil {
			return sandbox.ErrMoved
		}
	}
	return err
}

// ToBuilder runs a request on the node that has the builds of the template that a reference or an ID names.
// With newBuild it sees to it that there is such a node.
func (r *Router) ToBuilder(ctx context.Context, who auth.Caller, reference string, newBuild bool, req Request) error {
	catalog := r.Resolver.Catalog
	return r.dispatch(ctx, req, func(chosen bool) (placement.Target, error) {
		if chosen {
			return placement.Here, nil
		}
		if !newBuild {
			t, _ := catalog.Find(who, reference)
			if target, found := r.Placer.Builder(cmp.Or(t.ID, reference)); found || t.ID != "" {
				return target, nil
			}
		}
		name, invalid := catalog.ParseName(who, reference)
		if invalid != nil {
			return placement.Here, nil //nolint:nilerr // the request itself will say what is wrong
		}
		id := catalog.Owned(name).OrNew(name).ID
		if newBuild {
			return r.Placer.AssignBuilder(id)
		}
		target, _ := r.Placer.Builder(id)
		return target, nil
	})
}

// FindForTraffic is like Directory.Get, and asks etcd only about a sandbox that does not seem to be running.
func (r *Router) FindForTraffic(id string) (sandbox.Sandbox, error) {
	s, err := r.Directory.Get(id)
	if s.State == sandbox.Running {
		return s, err
	}
	if err := r.Session.Refresh(); err != nil {
		return s, err
	}
	return r.Directory.Get(id)
}

// Traffic carries traffic to a sandbox, and with mayResume may resume it. The context of Here ends if this node has to stop serving.
func (r *Router) Traffic(ctx context.Context, id string, mayResume bool, req Request) error {
	var serving context.Context
	here := req.Here
	req.Here = func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(serving, cancel)()
		return r.retryIfMoved(id, here(ctx))
	}
	return r.dispatch(ctx, req, func(chosen bool) (_ placement.Target, err error) {
		if serving, err = r.Session.Serving(); err != nil {
			return placement.Here, err
		}
		return r.locateForTraffic(ctx, id, mayResume, chosen)
	})
}

func (r *Router) locateForTraffic(ctx context.Context, id string, mayResume, chosen bool) (placement.Target, error) {
	s, err := r.Directory.Get(id)
	if err != nil {
		return placement.Here, err
	}
	if mayResume && s.ResumesOnTraffic() && !s.Pause.Moving {
		return r.locate(ctx, id, placement.Resume, chosen)
	}
	if r.has(id) && r.Session.Ready() != nil { // after a restart during an outage of etcd, the node's own record is all there is
		return placement.Here, nil //nolint:nilerr // not being ready is no failure here
	}
	target, err := r.locate(ctx, id, placement.Look, chosen)
	if err == nil && target.Self && !r.has(id) {
		return placement.Here, sandbox.NotFound(id)
	}
	return target, err
}
