package sandbox

import (
	"context"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/history"
	"agentenv/internal/pace"
	"agentenv/internal/records"
)

// killGrace is how long a kill waits for another operation before it ends the VM under that one.
const killGrace = 10 * time.Second

// Config is what a Manager works with.
type Config struct {
	// Index starts empty, and is kept up to date with the host's records.
	Index     *Index
	Launcher  *engine.Launcher
	Admission *admission.Controller
	Holds     *collector.Holds
	Peers     Peers
	History   *history.Store
	Exits     Exits
	Volumes   Volumes
	// BootID tells this boot of the host from every other.
	BootID string
}

// Manager has the operations on the sandboxes of this host. Once one has begun it finishes or rolls back, whatever its caller does.
type Manager struct {
	Config
	Registry *Registry
	Warmer   *Warmer
}

// Open loads the sandboxes, and adopts the VMs that an earlier process left.
func Open(db *records.DB, config Config) (*Manager, error) {
	m := &Manager{Config: config}
	m.Registry = &Registry{
		table: Table(db), index: config.Index, holds: config.Holds, peers: config.Peers, history: config.History, quota: config.Admission.Quota, bootID: config.BootID,
		onDue: m.expire, saves: pace.NewSignal(), stopping: make(chan struct{}), entries: map[string]*entry{},
	}
	m.Warmer = newWarmer(m.Registry, config.Launcher.Engine, config.Admission)
	all, err := m.Registry.table.All()
	if err != nil {
		return nil, err
	}
	for _, record := range all {
		m.recover(record)
	}
	return m, nil
}

// Close waits for the operations under way. Running VMs are left for the next process to adopt.
func (m *Manager) Close() { m.Registry.close() }

// Kill ends a sandbox and deletes what it has stored.
func (m *Manager) Kill(ctx context.Context, id string) (err error) {
	defer observe("kill", id, time.Now(), &err)
	force := time.AfterFunc(killGrace, func() {
		if _, _, vm := m.Registry.lookUp(id); vm != nil {
			vm.Kill()
		}
	})
	defer force.Stop()
	return m.Registry.withTransition(context.WithoutCancel(ctx), id, kill, func(_ context.Context, e *entry) error {
		return m.Registry.remove(e, "killed")
	})
}

func (r *Registry) remove(e *entry, reason string) error {
	e.vm.settle(context.Background(), r.history, e.record, settleLimit)
	return r.commit(e, kill, nil, func(s *Sandbox) { s.Reason = reason })
}
