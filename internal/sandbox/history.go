package sandbox

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/history"
)

// settleLimit is how long a pause or a kill waits for the guest to say what has become of its commands.
const settleLimit = time.Second

// MaxMetadataBytes bounds the keys and values of a sandbox's or a snapshot's metadata together.
const MaxMetadataBytes = 64 << 10

// settle brings a running sandbox's history up to date. A guest that does not answer leaves it as it is.
func (vm *runningVM) settle(ctx context.Context, store *history.Store, s Sandbox, limit time.Duration) {
	if vm == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	store.Log(s.ID, s.Epoch).Settle(ctx, vm.Agent().Progress)
}

// SettleHistory takes up the unfinished commands among entries, and asks the guest about them. It reports false if the sandbox is not running here.
func (r *Registry) SettleHistory(ctx context.Context, id string, entries []*history.Entry) bool {
	_, s, vm := r.lookUp(id)
	if vm != nil {
		r.history.Log(id, s.Epoch).Adopt(entries)
		vm.settle(ctx, r.history, s, 5*settleLimit)
	}
	return vm != nil
}

// Ending describes a sandbox that ends now.
func (s Sandbox) Ending(reason string) history.Ending {
	return history.Ending{
		ID: s.ID, Team: s.Team, TemplateID: s.TemplateID, Alias: s.Alias, ParentID: s.ParentID, Start: s.Start, Metadata: s.Metadata,
		StartedAt: s.StartedAt, EndedAt: time.Now().UTC(), Reason: reason, Epoch: s.Epoch, Lineage: s.Lineage, Log: s.History,
	}
}

// Ended is the error for a sandbox whose ending is known.
func Ended(e *history.Ending) error {
	return fmt.Errorf("sandbox %q was %w: it was %s at %s", e.ID, ErrNotFound, e.Reason, e.EndedAt.Format(time.RFC3339))
}

// Labels changes metadata: a nil value removes its key.
type Labels map[string]*string

// Apply returns the metadata with the changes.
func (l Labels) Apply(metadata map[string]string) (map[string]string, error) {
	if len(l) == 0 {
		return metadata, nil
	}
	changed, size := map[string]string{}, 0
	maps.Copy(changed, metadata)
	for key, value := range l {
		if delete(changed, key); value != nil {
			changed[key] = *value
		}
	}
	for key, value := range changed {
		size += len(key) + len(value)
	}
	if size > MaxMetadataBytes {
		return nil, fmt.Errorf("%w: the metadata would have %d bytes, and the limit is %d", fs.ErrInvalid, size, MaxMetadataBytes)
	}
	return changed, nil
}

// Label changes the metadata of a sandbox in any state, and returns the result.
func (m *Manager) Label(ctx context.Context, id string, labels Labels) (metadata map[string]string, err error) {
	err = m.Registry.withTransition(ctx, id, label, func(_ context.Context, e *entry) (err error) {
		if metadata, err = labels.Apply(e.record.Metadata); err != nil {
			return err
		}
		more := Spec{Team: e.record.Team, Metadata: metadata}
		if admission.MapFootprint(metadata) > admission.MapFootprint(e.record.Metadata) {
			if err := m.Index.checkFootprint(&more); err != nil {
				return err
			}
		}
		return m.Registry.commit(e, label, e.vm, func(s *Sandbox) { s.Metadata = metadata })
	})
	return metadata, err
}
