package placement

import (
	"time"

	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/sandbox"
)

// Intent is what a request means to do with a sandbox.
type Intent int

// The intents.
const (
	// Look needs only the record.
	Look Intent = iota
	// Use needs the sandbox's owner, but starts no VM.
	Use
	Resume
	// Restart is a Resume from the disk alone, which a lost sandbox may be capable of too.
	Restart
	RollBack
)

// Route returns the node that is to answer for a sandbox, which must then take it over if it is not the owner.
// orphan is set instead if the sandbox has no live owner, and needs none for this intent.
func (p *Placer) Route(id string, intent Intent) (_ Target, orphan bool, _ error) {
	p.View.RLock()
	defer p.View.RUnlock()
	state := p.View.State
	e := state.Sandboxes[id]
	if e == nil {
		return Target{}, false, sandbox.NotFound(id)
	}
	owner, s := state.Nodes[e.Node], state.Report(e)
	startsVM := intent == RollBack || (intent == Resume || intent == Restart) && s.State == sandbox.Paused || intent == Restart && s.Saved.Salvaged
	switch {
	case owner.Alive() && (!startsVM || !state.Movable(e)):
		return Target{Peer: state.Peer(owner)}, false, nil
	case intent == Look:
		return Target{}, true, nil
	case s.State == sandbox.Lost && !startsVM:
		return Target{}, false, s.Missing()
	}
	target, err := p.placeLocked(Need{Load: s.Load(), Snapshot: s.Snapshot, Template: s.Alias}, owner)
	if !target.Fits && owner.Alive() && (err != nil || !owner.Draining) { // if it has to wait anyway, it waits where its data is
		target.Done()
		return Target{Peer: state.Peer(owner)}, false, nil
	}
	return target, false, err
}

// ByName returns the eligible node that a name falls to, which is the same on all nodes.
func (p *Placer) ByName(name string, eligible func(*cluster.Node) bool) (Target, error) {
	p.View.RLock()
	defer p.View.RUnlock()
	if n := p.View.State.Pick(name, eligible); n != nil {
		return Target{Peer: p.View.State.Peer(n)}, nil
	}
	return Target{}, errNoNode
}

// Builder returns the node that has a template's builds, or this one if that is lost. found is false if the template has never had one.
func (p *Placer) Builder(templateID string) (_ Target, found bool) {
	p.View.RLock()
	defer p.View.RUnlock()
	state := p.View.State
	b, found := state.Builders[templateID]
	if n := state.Nodes[b.Node]; n.Alive() {
		return Target{Peer: state.Peer(n)}, found
	}
	return Here, found
}

// AssignBuilder returns the node for a template's next build. That is the node of its last one, if it still takes work.
func (p *Placer) AssignBuilder(templateID string) (target Target, err error) {
	view, state := p.View, p.View.State
	err = view.Update(func() (mirror.Txn, error) {
		b := state.Builders[templateID]
		n := state.Nodes[b.Node]
		if !n.Open() {
			n = state.Pick(templateID, (*cluster.Node).Open)
		}
		if n == nil {
			return mirror.Txn{}, errNoNode
		}
		target = Target{Peer: state.Peer(n)}
		if n.ID == b.Node && time.Since(b.At) < cluster.BuilderLife/2 {
			return mirror.Txn{}, nil
		}
		key := mirror.Key(cluster.BuildersTable, templateID)
		return mirror.When(view.UnchangedLocked(key), view.Put(key, cluster.Builder{Node: n.ID, At: time.Now().UTC()})), nil
	})
	return target, err
}
