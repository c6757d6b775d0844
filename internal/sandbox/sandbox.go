// Package sandbox owns the lifecycle of sandboxes: their states, deadlines, records and recovery.
// It knows nothing of HTTP.
package sandbox

import (
	"errors"
	"fmt"
	"time"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/history"
	"agentenv/vmunit/network"
)

// State is a state that a sandbox rests in. While an operation is under way the sandbox shows
// the state that it started from, so that a crash at any moment leaves one of these on record.
type State string

// The states of a sandbox.
const (
	Running State = "running"
	Paused  State = "paused"
	// Lost is a sandbox whose VM ended unasked. Its record stays a while, to tell callers why, and to be rolled back or started from its disk.
	Lost State = "lost"

	absent State = "" // before its create, and after its kill
)

// event is something that happens to a sandbox.
type event string

const (
	create    event = "create"
	connect   event = "connect to"
	retime    event = "set the timeout of"
	configure event = "configure"
	label     event = "label"
	capture   event = "capture"
	pause     event = "pause"
	kill      event = "kill"
	lose      event = "lose"
	rollBack  event = "roll back"
	// restart is a lost sandbox starting from the disk that it was lost with.
	restart event = "restart"
	// noteSave is a snapshot becoming the one to go back to.
	noteSave event = "note a snapshot of"
)

// transitions is the whole lifecycle. Events on one sandbox happen one at a time, in the order
// in which they get its lock, and each sees the state that the one before left.
var transitions = map[State]map[event]State{
	absent:  {create: Running},
	Running: {connect: Running, retime: Running, configure: Running, label: Running, capture: Running, pause: Paused, kill: absent, lose: Lost, rollBack: Running, noteSave: Running},
	Paused:  {connect: Running, configure: Paused, label: Paused, kill: absent, rollBack: Running},
	Lost:    {label: Lost, kill: absent, rollBack: Running, restart: Running, noteSave: Lost},
}

// Sandbox is a sandbox's record. Values are copies whose maps are shared and must not be changed.
type Sandbox struct {
	ID    string `json:"id"`
	State State  `json:"state"`
	Spec
	// AccessToken guards the agent's port. It stays the same across pauses.
	AccessToken string `json:"accessToken"`
	// TrafficToken guards its other ports, if they are private.
	TrafficToken string `json:"trafficToken,omitempty"`
	// ParentID is the sandbox that this one was forked from.
	ParentID string `json:"parentID,omitempty"`
	// Lineage is the history that it has inherited, oldest first.
	Lineage []history.Part `json:"lineage,omitempty"`
	// Start is the snapshot that it was created or forked from, kept for diffs. The sandbox can move without it, so it may be missing.
	Start string `json:"start,omitempty"`
	// Rollbacks counts how often it has gone back.
	Rollbacks int `json:"rollbacks,omitempty"`
	// StartedAt is the time of the create or the last resume.
	StartedAt time.Time `json:"startedAt"`
	// EndAt is the deadline while running, and otherwise the time at which it stopped.
	EndAt time.Time `json:"endAt"`
	// Slot is where it runs.
	Slot string `json:"slot,omitempty"`
	// Boot is the boot of the host in which it last ran.
	Boot string `json:"boot,omitempty"`
	// Snapshot is its last pause or snapshot, if it has had one, and Saved describes that.
	Snapshot string `json:"snapshot,omitempty"`
	Saved    Saved  `json:"saved,omitzero"`
	// Fallback is the save before Snapshot, kept while it is unknown whether Snapshot can be resumed, or while that is a salvaged disk.
	Fallback Origin `json:"fallback,omitzero"`
	// Pause describes the pause of a paused sandbox.
	Pause PauseInfo `json:"pause,omitzero"`
	// Reason says why it was lost or killed.
	Reason string `json:"reason,omitempty"`
	// History is its latest changes of state, and the end of its console at each pause.
	History []guest.LogLine `json:"history,omitempty"`
	// Epoch counts its moves between the nodes of a cluster. A node whose record has an older one has lost it.
	Epoch int64 `json:"epoch,omitempty"`
	// Node is the name of its owner in what a cluster reports, and is not stored.
	Node string `json:"-"`
}

// Saved describes what a sandbox can go back to.
type Saved struct {
	At time.Time `json:"at"`
	// Unresponsive means that the guest did not answer and has not been resumed since. It may have been halted, or only busy.
	Unresponsive bool `json:"silent,omitempty"`
	// Salvaged means that this is only the disk of a lost sandbox, as it was when the VM ended.
	Salvaged bool `json:"salvaged,omitempty"`
	// Shape is nil if it is the sandbox's own.
	Shape *engine.Shape `json:"Shape,omitempty"`
}

// Snapshots lists the snapshots that the record holds.
func (s *Sandbox) Snapshots() []string {
	if s.Snapshot == "" {
		return nil
	}
	if s.Fallback.Snapshot == "" {
		return []string{s.Snapshot}
	}
	return []string{s.Snapshot, s.Fallback.Snapshot}
}

// PauseInfo describes a pause.
type PauseInfo struct {
	DiskOnly bool `json:"diskOnly,omitempty"`
	// Remaining is set if nobody asked for the pause, and is the time that the sandbox had left.
	Remaining time.Duration `json:"remaining,omitempty"`
	// Pressure says that the reason was the host's lack of memory.
	Pressure bool `json:"pressure,omitempty"`
	// Moving says that it was for a move to another node, on which traffic waits for it too.
	Moving bool `json:"moving,omitempty"`
	// RetainedFrom is when the retention began to run.
	RetainedFrom time.Time `json:"retainedFrom"`
}

// Spec is what a create decides. A fork inherits all of it.
type Spec struct {
	Team       string `json:"team"`
	TemplateID string `json:"templateID"`
	Alias      string `json:"alias,omitempty"`
	engine.Shape
	Metadata map[string]string `json:"metadata,omitempty"`
	Env      map[string]string `json:"env,omitempty"`
	// AutoPause makes the deadline pause the sandbox instead of killing it, and with AutoPauseDiskOnly keep only its disk.
	AutoPause         bool `json:"autoPause,omitempty"`
	AutoPauseDiskOnly bool `json:"autoPauseDiskOnly,omitempty"`
	// AutoResume, if not zero, is the timeout with which traffic resumes it.
	AutoResume time.Duration `json:"autoResume,omitempty"`
	// Retention, if not zero, is how long it may stay paused before it is deleted.
	Retention time.Duration  `json:"retention,omitempty"`
	Ingress   Ingress        `json:"ingress,omitzero"`
	Egress    network.Egress `json:"egress,omitzero"`
	Mounts    []Mount        `json:"mounts,omitempty"`
	// Audiences has those of the identity tokens that its rules can name.
	Audiences map[string]string `json:"audiences,omitempty"`
	// Request identifies the create, for a client that repeats it. Forks do not inherit it.
	Request string `json:"request,omitempty"`
}

// Ingress says how the proxy treats a sandbox's own ports.
type Ingress struct {
	// Private makes them need the traffic token.
	Private bool `json:"private,omitempty"`
	// HideLoopback keeps out of reach what listens only on the guest's loopback.
	HideLoopback bool `json:"hideLoopback,omitempty"`
	// MaskHost replaces the Host header.
	MaskHost string `json:"maskHost,omitempty"`
	TLSPorts []int  `json:"tlsPorts,omitempty"`
}

// The failures that callers tell apart. The errors that wrap them say more.
var (
	ErrNotFound           = errors.New("not found")
	ErrPausedUnresponsive = errors.New("its guest was not answering when it was paused, and still does not")
	ErrNothingSaved       = errors.New("it has had no pause or snapshot to go back to")
)

// NotFound is the error for a sandbox that does not exist, or that the caller must not know of.
func NotFound(id string) error { return Sandbox{}.missing(id) }

// StateError refuses an operation that the sandbox's state does not allow.
type StateError struct {
	ID    string
	State State
	event event
}

func (e *StateError) Error() string {
	return fmt.Sprintf("cannot %s sandbox %s: it is %s", e.event, e.ID, e.State)
}

// Gone reports whether the sandbox has been killed.
func (s Sandbox) Gone() bool { return s.State == absent }

// Missing explains why a sandbox that is lost or gone is not there, and is nil for any other.
func (s Sandbox) Missing() error { return s.missing(s.ID) }

// missing explains why a sandbox is not there. It returns nil for one that is.
func (s Sandbox) missing(id string) error {
	switch s.State {
	case absent:
		return fmt.Errorf("sandbox %.64q was %w", id, ErrNotFound)
	case Lost:
		var remedy string
		if s.Saved.Salvaged {
			remedy = "; it can start from what it had synced to its disk, if you connect to it with memory set to false"
		}
		if to := s.RollbackTarget(); to.Snapshot != "" {
			remedy += fmt.Sprintf("; it can go back to its state of %s, with POST /sandboxes/%s/rollback", to.At.Format(time.RFC3339), id)
		}
		return fmt.Errorf("sandbox %q was %w: it was lost at %s, because %s%s", id, ErrNotFound, s.EndAt.Format(time.RFC3339), s.Reason, remedy)
	}
	return nil
}

// next returns the state that an event leads to.
func (s Sandbox) next(ev event) (State, error) {
	if to, ok := transitions[s.State][ev]; ok {
		return to, nil
	}
	if err := s.missing(s.ID); err != nil {
		return absent, err
	}
	return absent, &StateError{ID: s.ID, State: s.State, event: ev}
}
