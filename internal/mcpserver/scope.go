package mcpserver

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/sandbox"
)

const (
	// ownerLabel is in the metadata of what a server makes. The API thus knows of a sandbox whose answer was lost, and of an earlier server's.
	ownerLabel = "mcp.owner"
	// removalLimit keeps a server whose client has left from waiting for ever.
	removalLimit = time.Minute
)

// scope decides which sandboxes and checkpoints the agent reaches.
type scope struct {
	api   api
	owner string
	all   bool
}

func (s scope) label() map[string]string { return map[string]string{ownerLabel: s.owner} }

func (s scope) owns(metadata map[string]string) bool { return metadata[ownerLabel] == s.owner }

func (s scope) filter(query url.Values) url.Values {
	if !s.all {
		query.Set("metadata", url.Values{ownerLabel: {s.owner}}.Encode())
	}
	return query
}

// sandboxes has the newest first.
func (s scope) sandboxes(ctx context.Context) ([]httpapi.Listed, error) {
	return list[httpapi.Listed](ctx, s.api, "/v2/sandboxes", s.filter(url.Values{"state": {"running,paused,lost"}}))
}

// checkpoints returns those of one sandbox, or of all, with the newest first.
func (s scope) checkpoints(ctx context.Context, sandboxID string) ([]httpapi.Snapshot, error) {
	return list[httpapi.Snapshot](ctx, s.api, "/snapshots", s.filter(url.Values{"sandboxID": {sandboxID}}))
}

// found is a sandbox that the agent may reach. One that is lost or has ended has only gone, which says so.
type found struct {
	httpapi.Detail
	gone error
}

var errOutOfReach = errors.New("this server has no such sandbox")

// find answers alike for a sandbox that does not exist and for one that is out of reach.
func (s scope) find(ctx context.Context, id string) (f found, err error) {
	err = s.api.do(ctx, http.MethodGet, sandboxPath(id, ""), nil, &f.Detail)
	if statusOf(err) == http.StatusNotFound {
		f, err = s.findGone(ctx, id, err)
	}
	if statusOf(err) == http.StatusNotFound || err == nil && !s.all && !s.owns(f.Metadata) {
		return found{}, advise(fmt.Errorf("%w: %s", errOutOfReach, id), "Call list_sandboxes for the IDs that you can use, or create_sandbox for a new one.")
	}
	return f, err
}

func (s scope) findGone(ctx context.Context, id string, why error) (f found, err error) {
	lost, err := list[httpapi.Listed](ctx, s.api, "/v2/sandboxes", s.filter(url.Values{"state": {string(sandbox.Lost)}}))
	if err != nil {
		return f, err
	}
	if at := slices.IndexFunc(lost, func(l httpapi.Listed) bool { return l.SandboxID == id }); at >= 0 {
		f.Listed = lost[at]
		f.gone = advise(fmt.Errorf("sandbox %s is lost, because %s", id, f.Reason), "Call rollback to bring it back from a checkpoint, or kill_sandbox to drop it.")
		return f, nil
	}
	var ending httpapi.Ending
	err = s.api.do(ctx, http.MethodGet, sandboxPath(id, "/ending"), nil, &ending)
	if statusOf(err) == http.StatusConflict { // it has not ended, so it is lost and out of reach
		return f, why
	}
	f.Metadata, f.gone = ending.Metadata, advise(why, "Call create_sandbox for a new one. Its template can be a checkpoint of this one.")
	return f, err
}

// findLive is find for a sandbox that has to be running or paused.
func (s scope) findLive(ctx context.Context, id string) (found, error) {
	f, err := s.find(ctx, id)
	if err == nil {
		err = f.gone
	}
	return f, err
}

var errNoCheckpoint = errors.New("this server has no such checkpoint")

// checkCheckpoint refuses what is not a checkpoint in reach. That includes every template, also with all.
func (s scope) checkCheckpoint(ctx context.Context, id string) error {
	known, err := s.checkpoints(ctx, "")
	if err != nil || slices.ContainsFunc(known, func(c httpapi.Snapshot) bool { return c.SnapshotID == id }) {
		return err
	}
	return advise(fmt.Errorf("%w: %s", errNoCheckpoint, id), "Call list_checkpoints for the IDs that you can use.")
}

// removeOwn kills the sandboxes that this server has made, and then deletes its checkpoints, which those may have been using.
func (s scope) removeOwn(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, removalLimit)
	defer cancel()
	s.all = false
	sandboxes, err := s.sandboxes(ctx)
	err = errors.Join(err, removeAll(sandboxes, func(l httpapi.Listed) error { return s.api.kill(ctx, l.SandboxID) }))
	checkpoints, listErr := s.checkpoints(ctx, "")
	err = errors.Join(err, listErr, removeAll(checkpoints, func(c httpapi.Snapshot) error { return s.api.deleteSnapshot(ctx, c.SnapshotID) }))
	if err != nil {
		return fmt.Errorf("sandboxes or snapshots with the metadata %s=%s may remain: %w", ownerLabel, s.owner, err)
	}
	return nil
}

// removeAll works on several items at once, since clients allow only a few seconds before they kill a server.
func removeAll[Item any](items []Item, remove func(Item) error) error {
	failures, turns := make([]error, len(items)), make(chan struct{}, 16)
	var wg sync.WaitGroup
	for i, item := range items {
		turns <- struct{}{}
		wg.Go(func() {
			if err := remove(item); statusOf(err) != http.StatusNotFound {
				failures[i] = err
			}
			<-turns
		})
	}
	wg.Wait()
	return errors.Join(failures...)
}
