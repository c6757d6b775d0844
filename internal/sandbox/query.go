package sandbox

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"
)

// AllStates are those that a record can have, and Existing those of a sandbox that has not been lost.
var (
	AllStates = []State{Running, Paused, Lost}
	Existing  = []State{Running, Paused}
)

// Query selects records. Zero fields match all.
type Query struct {
	States           []State
	Team, TemplateID string
	IDPrefix         string
	// RequestKey is Request up to its first space.
	RequestKey string
	// Metadata has pairs that a record must all have.
	Metadata     map[string]string
	StartedAfter time.Time

	// The records come by their Place, the oldest first unless NewestFirst is set, and from beyond After.
	NewestFirst bool
	After       *Place
}

// HasAll reports whether metadata has every one of some pairs.
func HasAll(metadata, pairs map[string]string) bool {
	for name, want := range pairs {
		if content, ok := metadata[name]; !ok || content != want {
			return false
		}
	}
	return true
}

// Matches reports whether a record meets the conditions, wherever it stands.
func (q *Query) Matches(s *Sandbox) bool {
	fits := func(want, have string) bool { return want == "" || want == have }
	return HasAll(s.Metadata, q.Metadata) && q.wants(s.State) && fits(q.Team, s.Team) && fits(q.TemplateID, s.TemplateID) &&
		strings.HasPrefix(s.ID, q.IDPrefix) && (q.RequestKey == "" || q.RequestKey == s.requestKey()) && !s.StartedAt.Before(q.StartedAfter)
}

func (q *Query) wants(state State) bool { return q.States == nil || slices.Contains(q.States, state) }

func (q *Query) direction() int {
	if q.NewestFirst {
		return -1
	}
	return 1
}

// earliest is StartedAfter as a Place has it, which cannot hold every year.
func (q *Query) earliest() int64 {
	if sinceEpoch := q.StartedAfter.Sub(time.Unix(0, 0)); sinceEpoch > 0 {
		return int64(sinceEpoch)
	}
	return math.MinInt64
}

func (s *Sandbox) requestKey() string {
	key, _, _ := strings.Cut(s.Request, " ")
	return key
}

// Place is where a sandbox stands in a list.
type Place struct {
	UnixNano int64
	ID       string
}

// Place orders sandboxes by their last start.
func (s *Sandbox) Place() Place { return Place{s.StartedAt.UnixNano(), s.ID} }

// Compare orders places, the oldest first.
func (p Place) Compare(other Place) int {
	return cmp.Or(cmp.Compare(p.UnixNano, other.UnixNano), cmp.Compare(p.ID, other.ID))
}
