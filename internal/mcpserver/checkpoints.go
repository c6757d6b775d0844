package mcpserver

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"agentenv/httpapi"
	"agentenv/internal/sandbox"
)

const (
	noteLabel = "mcp.note"
	maxNote   = 200
)

// checkpointTools make and use snapshots. Those have no names, so an agent cannot replace a template.
type checkpointTools struct{ *server }

func (t checkpointTools) register(box *toolbox) {
	add(box, tool{
		name: "checkpoint", title: "Save a checkpoint", effect: adds, rules: rules{"note": func(s *jsonschema.Schema) { s.MaxLength = new(maxNote) }},
		description: "Save a sandbox's files, memory and running processes, while it goes on. The ID is for rollback, diff and create_sandbox.",
	}, t.save)
	add(box, tool{
		name: "rollback", title: "Roll a sandbox back", effect: replaces,
		description: "Put a sandbox back to a checkpoint, under the same ID. All that it has done since is dropped, except outside itself. Checkpoints remain.",
	}, t.rollBack)
	add(box, tool{
		name: "list_checkpoints", title: "List checkpoints", effect: reads, rules: pagingRules,
		description: "List checkpoints with their notes, the newest first.",
	}, t.list)
	add(box, tool{
		name: "delete_checkpoint", title: "Delete a checkpoint", effect: replaces,
		description: "Delete a checkpoint, to free what it stores.",
	}, t.delete)
}

type checkpoint struct {
	CheckpointID string    `json:"checkpoint_id"`
	SandboxID    string    `json:"sandbox_id"`
	CreatedAt    time.Time `json:"created_at"`
	Note         string    `json:"note,omitempty"`
}

func checkpointOf(s httpapi.Snapshot) checkpoint {
	return checkpoint{s.SnapshotID, s.SandboxID, s.CreatedAt.Truncate(time.Second), clip(s.Metadata[noteLabel], maxMessage)}
}

type saveArguments struct {
	target
	Note string `json:"note,omitempty" jsonschema:"what this state is, for list_checkpoints"`
}

func (t checkpointTools) save(ctx context.Context, in saveArguments) (checkpoint, error) {
	if _, err := t.scope.findLive(ctx, in.SandboxID); err != nil {
		return checkpoint{}, err
	}
	labels := t.scope.label()
	if in.Note != "" {
		labels[noteLabel] = in.Note
	}
	// The API finishes a snapshot whose client has left. Without waiting for that, the clean-up could miss it.
	var saved httpapi.Snapshot
	err := t.api.do(context.WithoutCancel(ctx), http.MethodPost, sandboxPath(in.SandboxID, "/snapshots"), map[string]any{"metadata": labels, "allowPaused": true}, &saved)
	return checkpointOf(saved), err
}

type rollbackArguments struct {
	target
	CheckpointID string `json:"checkpoint_id,omitempty" jsonschema:"by default the sandbox's newest; it may be another sandbox's"`
}

type rolledBack struct {
	SandboxID    string `json:"sandbox_id"`
	CheckpointID string `json:"checkpoint_id"`
}

func (t checkpointTools) rollBack(ctx context.Context, in rollbackArguments) (out rolledBack, err error) {
	out.SandboxID = in.SandboxID
	err = t.waker.during(ctx, in.SandboxID, func(f found) (err error) {
		if f.gone != nil && f.State != sandbox.Lost {
			return f.gone
		}
		if out.CheckpointID, err = t.choose(ctx, in); err != nil {
			return err
		}
		timeout := t.Idle
		if f.State == sandbox.Running {
			timeout = max(timeout, time.Until(f.EndAt).Truncate(time.Second))
		}
		return t.api.do(ctx, http.MethodPost, sandboxPath(in.SandboxID, "/rollback"), map[string]any{"snapshotID": out.CheckpointID, "timeout": seconds(timeout)}, nil)
	})
	return out, err
}

// choose does not leave the default to the API, which would take a pause that the agent knows nothing of.
func (t checkpointTools) choose(ctx context.Context, in rollbackArguments) (string, error) {
	if in.CheckpointID != "" {
		return in.CheckpointID, t.scope.checkCheckpoint(ctx, in.CheckpointID)
	}
	own, err := t.scope.checkpoints(ctx, in.SandboxID)
	if err != nil {
		return "", err
	}
	if len(own) == 0 {
		return "", advise(fmt.Errorf("sandbox %s has no checkpoint of its own", in.SandboxID), "Give a checkpoint_id from list_checkpoints, or start afresh with create_sandbox.")
	}
	return own[0].SnapshotID, nil
}

type listCheckpointsArguments struct {
	SandboxID string `json:"sandbox_id,omitempty" jsonschema:"only those of this sandbox"`
	paging
}

func (t checkpointTools) list(ctx context.Context, in listCheckpointsArguments) (page[checkpoint], error) {
	all, err := t.scope.checkpoints(ctx, in.SandboxID)
	return pageOf(all, in.paging, t.MaxOutput, checkpointOf), err
}

type deleteArguments struct {
	CheckpointID string `json:"checkpoint_id" jsonschema:"from checkpoint or list_checkpoints"`
}

type deleted struct {
	Deleted string `json:"deleted"`
}

func (t checkpointTools) delete(ctx context.Context, in deleteArguments) (deleted, error) {
	err := t.scope.checkCheckpoint(ctx, in.CheckpointID)
	if err == nil {
		err = adviseOn(t.api.deleteSnapshot(ctx, in.CheckpointID), http.StatusBadRequest, "Call kill_sandbox on the sandboxes that were created from it first.")
	}
	return deleted{in.CheckpointID}, err
}
