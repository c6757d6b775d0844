package service

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/history"
	"agentenv/internal/pace"
	"agentenv/internal/sandbox"
)

const (
	// maxHistoryRead bounds what one reader takes of a sandbox's files and its ancestors'.
	maxHistoryRead = 128 << 20
	// Other nodes get endingTime to say whether a sandbox has ended there, and historyTime to send their files.
	endingTime, historyTime = time.Second, 30 * time.Second
)

// Histories answers what sandboxes have done, and why they have ended. Each node has the part that happened on it.
type Histories struct {
	Store     *history.Store
	Registry  *sandbox.Registry
	Directory Directory
	Teams     *auth.Teams
	// These three are nil on a host that is not in a cluster. Ready fails until the node knows the cluster's sandboxes.
	View  *cluster.View
	Peers *cluster.Client
	Ready func() error

	sweeping sync.Mutex
	// purged has the deletions of teams whose histories are gone.
	purged map[string]auth.Deletion
}

// HistoryQuery asks a node for its files of a part.
type HistoryQuery struct {
	Part  history.Part `json:"part"`
	Whole bool         `json:"whole"`
}

// askOthers makes a call on every other node. complete is false if one is lost or does not answer.
func askOthers[Out any](ctx context.Context, h *Histories, limit time.Duration, call string, in any) (answers []Out, complete bool) {
	if h.View == nil {
		return nil, true
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	peers, complete := h.View.Others()
	var wg sync.WaitGroup
	var mu sync.Mutex
	for _, peer := range peers {
		wg.Go(func() {
			var answer Out
			err := h.Peers.Call(ctx, peer, call, in, &answer)
			mu.Lock()
			defer mu.Unlock()
			answers, complete = append(answers, answer), complete && err == nil
		})
	}
	wg.Wait()
	return answers, complete
}

// AskOthers makes a quick call on every other node, and does without those that do not answer.
func AskOthers[Out any](ctx context.Context, h *Histories, call string, in any) []Out {
	answers, _ := askOthers[Out](ctx, h, endingTime, call, in)
	return answers
}

// Ending returns why one of the caller's sandboxes has ended, or nil if that is not known.
func (h *Histories) Ending(ctx context.Context, who auth.Caller, id string) *history.Ending {
	found := []*history.Ending{h.Store.Ending(id)}
	if found[0] == nil {
		found = AskOthers[*history.Ending](ctx, h, cluster.CallEnding, id)
	}
	for _, e := range found {
		if e != nil && who.Owns(e.Team) && !h.Teams.Deletions()[e.Team].Covers(e.StartedAt) {
			return e
		}
	}
	return nil
}

// Of returns the history of a sandbox that exists, oldest first. For one that runs on this node, it is up to date.
func (h *Histories) Of(ctx context.Context, s sandbox.Sandbox) ([]*history.Entry, error) {
	own := history.Part{Sandbox: s.ID, Epoch: s.Epoch}
	pieces, err := h.read(ctx, s.Lineage, own)
	if err != nil {
		return nil, err
	}
	if entries := history.Fold(pieces); !slices.ContainsFunc(entries, unfinished) || !h.Registry.SettleHistory(ctx, s.ID, entries) {
		return entries, nil
	}
	pieces, err = h.read(ctx, s.Lineage, own)
	return history.Fold(pieces), err
}

func unfinished(e *history.Entry) bool { return e.End == nil }

// OfEnded is Of for a sandbox that is gone.
func (h *Histories) OfEnded(ctx context.Context, e *history.Ending) ([]*history.Entry, error) {
	pieces, err := h.read(ctx, e.Lineage, history.Part{Sandbox: e.ID, Epoch: e.Epoch})
	entries := history.Fold(pieces)
	for _, entry := range entries {
		if unfinished(entry) {
			entry.End = &history.End{At: e.EndedAt, Error: "the sandbox was " + e.Reason}
		}
	}
	return entries, err
}

// read goes from the newest to the oldest, so that the limit cuts off the ancestors.
func (h *Histories) read(ctx context.Context, lineage []history.Part, own history.Part) (pieces []history.Piece, err error) {
	room := maxHistoryRead
	for i, part := range slices.Backward(append(slices.Clone(lineage), own)) {
		if room <= 0 || i == 0 && len(lineage) >= history.MaxLineage {
			pieces = append(pieces, history.Piece{Sandbox: part.Sandbox, Missing: "what came before is beyond the limit of what a sandbox inherits"})
			break
		}
		files, complete, err := h.gather(ctx, HistoryQuery{part, i == len(lineage)})
		if err != nil {
			return nil, err
		}
		for _, epoch := range slices.Backward(slices.Sorted(maps.Keys(files))) {
			pieces, room = append(pieces, history.Piece{Sandbox: part.Sandbox, Content: files[epoch]}), room-len(files[epoch])
		}
		if !complete {
			pieces = append(pieces, history.Piece{Sandbox: part.Sandbox, Missing: "a part may be on a node that is away, or has been deleted"})
		}
	}
	slices.Reverse(pieces)
	return pieces, nil
}

// gather asks the other nodes only if this one may lack something.
func (h *Histories) gather(ctx context.Context, q HistoryQuery) (files map[int64][]byte, complete bool, err error) {
	if !q.Whole && q.Part.Epoch == 0 && q.Part.Bytes == 0 {
		return nil, true, nil
	}
	if files, err = h.Store.Read(q.Part, q.Whole); err != nil {
		return nil, false, err
	}
	_, owned := h.Registry.Record(q.Part.Sandbox)
	complete = int64(len(files)) > q.Part.Epoch || q.Whole && owned && q.Part.Epoch == 0
	if !complete {
		var others []map[int64][]byte
		others, complete = askOthers[map[int64][]byte](ctx, h, historyTime, cluster.CallHistory, q)
		for _, theirs := range others {
			maps.Copy(files, theirs)
		}
	}
	return files, complete && int64(len(files[q.Part.Epoch])) >= q.Part.Bytes, nil
}

// Run keeps the store within its limits until ctx ends.
func (h *Histories) Run(ctx context.Context) {
	for due := time.Now(); pace.Sleep(ctx, time.Minute); {
		if time.Now().Before(due) && !h.Store.OverLimit() && h.newDeletions() == nil {
			continue
		}
		if err := h.Sweep(); err != nil {
			slog.Warn("cannot delete old histories; trying again soon", "error", err)
			continue
		}
		due = time.Now().Add(history.SweepInterval - time.Minute)
	}
}

// newDeletions returns all deletions of teams if there has been one since the last sweep, and otherwise nil.
func (h *Histories) newDeletions() map[string]auth.Deletion {
	h.sweeping.Lock()
	defer h.sweeping.Unlock()
	if now := h.Teams.Deletions(); !maps.Equal(now, h.purged) {
		return now
	}
	return nil
}

// Sweep deletes the histories that are past their time or their limit, and those of deleted teams.
func (h *Histories) Sweep() error {
	if h.Ready != nil && h.Ready() != nil {
		return nil // it cannot know yet which are needed, and the next sweep will
	}
	deletions := h.newDeletions()
	h.sweeping.Lock()
	defer h.sweeping.Unlock()
	needed, dying := map[string]bool{}, false
	for s := range h.Directory.Select(sandbox.Query{}) {
		needed[s.ID], dying = true, dying || deletions[s.Team].Covers(s.StartedAt)
		for _, part := range s.Lineage {
			needed[part.Sandbox] = true
		}
	}
	var unwanted func(*history.Ending) bool
	if deletions != nil {
		unwanted = func(e *history.Ending) bool { return deletions[e.Team].Covers(e.StartedAt) }
	}
	err := h.Store.Sweep(needed, unwanted)
	if err == nil && deletions != nil && !dying {
		h.purged = deletions
	}
	return err
}
