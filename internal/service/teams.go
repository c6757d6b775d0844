package service

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/engine"
	"agentenv/internal/pace"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

const (
	// Each node looks for what deleted teams have left this often, which also catches a create that was under way.
	sweepInterval = 5 * time.Second
	// deleteTime is how long the deletion of a team waits for the other nodes.
	deleteTime = 30 * time.Second
)

// Teams makes teams, and deletes them with all that they own.
type Teams struct {
	*auth.Teams
	Catalog   *templates.Catalog
	Builder   *build.Builder
	Directory Directory
	// Kill ends a sandbox of this node or of a lost one. It fails with sandbox.ErrMoved for any other, which its own node ends.
	Kill func(ctx context.Context, id string) error
	// ForgetReplays drops the stored answers to the creates of deleted teams.
	ForgetReplays func(map[string]auth.Deletion) error
	// Belongings are the other kinds of thing that a team can own.
	Belongings []Belongings

	sweeping sync.Mutex
}

// Belongings are the secrets or the volumes of all teams.
type Belongings interface {
	HasAny(team string) bool
	// DeleteAll stops early once wanted is false.
	DeleteAll(team string, wanted func() bool) error
}

// Create refuses a name whose last team still owns anything, which the new one would inherit.
func (t *Teams) Create(name string, quota auth.Quota) (auth.Team, error) {
	if d, deleted := t.Deletions()[name]; deleted && !d.Replaced && t.ownsAny(name) {
		return auth.Team{}, fmt.Errorf("team %q %w, and is still being deleted; try again soon", name, auth.ErrExists)
	}
	return t.Teams.Create(name, quota)
}

// Delete returns once a team's keys, sandboxes, templates, secrets and volumes are gone. After a failure the nodes go on deleting by themselves.
func (t *Teams) Delete(ctx context.Context, name string) error {
	if err := t.Teams.Delete(name); err != nil {
		return err
	}
	for deadline := time.Now().Add(deleteTime); ; {
		if err := t.sweep(ctx); err != nil || !t.ownsAny(name) {
			return err
		}
		if time.Now().After(deadline) || !pace.Sleep(ctx, time.Second) {
			return fmt.Errorf("%w: team %q is deleted, and some nodes have yet to end its sandboxes", engine.ErrUnavailable, name)
		}
	}
}

func (t *Teams) ownsAny(team string) bool {
	for range t.Directory.Select(sandbox.Query{Team: team}) {
		return true
	}
	return len(t.templatesOf(team))+len(t.Keys(team)) > 0 || slices.ContainsFunc(t.Belongings, func(b Belongings) bool { return b.HasAny(team) })
}

func (t *Teams) templatesOf(team string) (own []templates.Template) {
	for _, template := range t.Catalog.List(auth.Caller{Team: team}) {
		if template.Team == team {
			own = append(own, template)
		}
	}
	return own
}

// Run deletes what deleted teams own, until ctx ends.
func (t *Teams) Run(ctx context.Context) {
	for pace.Sleep(ctx, sweepInterval) {
		if err := t.sweep(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot delete all that a deleted team owns; trying again soon", "error", err)
		}
	}
}

func (t *Teams) sweep(ctx context.Context) error {
	t.sweeping.Lock()
	defer t.sweeping.Unlock()
	deletions := t.Deletions()
	if len(deletions) == 0 {
		return nil
	}
	err := errors.Join(t.Builder.ForgetTeams(deletions), t.ForgetReplays(deletions))
	for name, d := range deletions {
		if d.Replaced {
			continue
		}
		err = errors.Join(err, t.killAll(ctx, name), t.deleteTemplates(name), t.RevokeDeleted(name))
		for _, b := range t.Belongings {
			err = errors.Join(err, b.DeleteAll(name, func() bool { return t.stillDeleted(name) }))
		}
	}
	return err
}

// stillDeleted guards against a team that has been made again since the sweep began.
func (t *Teams) stillDeleted(name string) bool {
	_, missing := t.Get(name)
	return missing != nil
}

func (t *Teams) killAll(ctx context.Context, team string) error {
	var kills errgroup.Group
	kills.SetLimit(pace.BulkWorkers())
	for s := range t.Directory.Select(sandbox.Query{Team: team}) {
		if !t.stillDeleted(team) {
			break
		}
		kills.Go(func() error {
			if err := t.Kill(ctx, s.ID); !errors.Is(err, sandbox.ErrMoved) && !errors.Is(err, sandbox.ErrNotFound) {
				return err
			}
			return nil
		})
	}
	return kills.Wait()
}

func (t *Teams) deleteTemplates(team string) error {
	for _, template := range t.templatesOf(team) {
		if _, err := t.Catalog.Change(template.AsRoot(), func(now templates.Template) (templates.Template, error) {
			if now.ID == "" || !t.stillDeleted(team) {
				return now, templates.NotFound(template.ID)
			}
			now.Builds = nil
			return now, nil
		}); errors.Is(err, sandbox.ErrNotFound) { // another node was quicker
			continue
		} else if err != nil {
			return err
		}
		t.Builder.ForgetTemplate(template.ID)
	}
	return nil
}
