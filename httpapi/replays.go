package httpapi

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/records"
)

const (
	// replayLife is how long the answer to a create with an Idempotency-Key is kept.
	replayLife = 24 * time.Hour
	// maxReplays is how many a team keeps. Past that the oldest go early, though a key is still known while its sandbox exists.
	maxReplays = 100000
	// Answers are deleted purgeBatch at a time, or once they are purgeDelay overdue, so that few creates pay for a write.
	purgeBatch, purgeDelay = 256, time.Hour
)

var validIdempotencyKey = regexp.MustCompile(`^[a-z0-9-]{1,255}$`)

var errOtherRequest = &Error{http.StatusConflict, "this Idempotency-Key was used for a different request", "idempotency_request_mismatch"}

// Replay is the outcome of a create that succeeded. One that failed left nothing, and may simply be tried again.
type Replay struct {
	Request string      `json:"request"`
	Answer  *Connection `json:"answer"` // nil while it is under way
	At      time.Time   `json:"at"`
}

// Replays makes creates that have the same Idempotency-Key give the same sandbox.
type Replays struct {
	table records.Table[Replay]
	limit int

	mu    sync.Mutex
	byKey map[string]Replay
	// byTeam has each team's stored answers, the oldest first.
	byTeam map[string][]stamp
}

// stamp names an answer. Its key may have got a later one since.
type stamp struct {
	key string
	at  time.Time
}

func teamOfKey(key string) string {
	team, _, _ := strings.Cut(key, "/")
	return team
}

// ReplayTable is where the answers are recorded.
func ReplayTable(db *records.DB) records.Table[Replay] {
	return records.NewTable[Replay](db, "replays")
}

// OpenReplays loads the stored answers.
func OpenReplays(db *records.DB) (r *Replays, err error) {
	r = &Replays{table: ReplayTable(db), limit: maxReplays, byTeam: map[string][]stamp{}}
	r.byKey, err = r.table.All()
	for key, stored := range r.byKey {
		r.byTeam[teamOfKey(key)] = append(r.byTeam[teamOfKey(key)], stamp{key, stored.At})
	}
	for _, stamps := range r.byTeam {
		slices.SortFunc(stamps, func(a, b stamp) int { return a.at.Compare(b.at) })
	}
	return r, err
}

// fingerprint identifies a request whatever the order of its JSON's keys.
func fingerprint(key string, request any) string {
	canonical, _ := json.Marshal(request) // it was decoded from JSON
	return fmt.Sprintf("%s %x", key, sha256.Sum256(canonical))
}

// once returns the answer stored under key, or else calls create and stores that.
func (r *Replays) once(key, request string, create func() (Connection, error)) (Connection, error) {
	r.purge(teamOfKey(key))
	r.mu.Lock()
	earlier, seen := r.byKey[key]
	if seen = seen && time.Since(earlier.At) < replayLife; !seen {
		r.byKey[key] = Replay{Request: request, At: time.Now()}
	}
	r.mu.Unlock()
	switch {
	case seen && earlier.Request != request:
		return Connection{}, errOtherRequest
	case seen && earlier.Answer == nil:
		return Connection{}, &Error{http.StatusConflict, "the request with this Idempotency-Key is still under way", "idempotency_in_progress"}
	case seen:
		return *earlier.Answer, nil
	}

	answer, err := create()
	outcome := Replay{Request: request, Answer: &answer, At: time.Now().UTC()}
	if err == nil {
		// The sandbox's own record names the request too, so a failure or a crash here makes no second one.
		if err := r.table.Put(key, outcome); err != nil {
			slog.Warn("cannot store the answer to a create", "error", err)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		delete(r.byKey, key)
		return answer, err
	}
	r.byKey[key] = outcome
	r.byTeam[teamOfKey(key)] = append(r.byTeam[teamOfKey(key)], stamp{key, outcome.At})
	return answer, nil
}

// purge deletes some old answers of a team, and of one other at random, since that may make no more creates.
func (r *Replays) purge(team string) {
	r.mu.Lock()
	old := r.takeOldLocked(team)
	for other := range r.byTeam {
		old = append(old, r.takeOldLocked(other)...)
		break
	}
	r.mu.Unlock()
	if old == nil {
		return
	}
	if err := r.table.Delete(old...); err != nil {
		slog.Warn("cannot delete old answers to creates", "error", err)
	}
}

// ForgetTeams drops the answers of deleted teams.
func (r *Replays) ForgetTeams(deletions map[string]auth.Deletion) error {
	var old []string
	r.mu.Lock()
	for team, d := range deletions {
		stamps := r.byTeam[team]
		for ; len(stamps) > 0 && d.Covers(stamps[0].at); stamps = stamps[1:] {
			if key := stamps[0].key; d.Covers(r.byKey[key].At) {
				delete(r.byKey, key)
				old = append(old, key)
			}
		}
		if r.byTeam[team] = stamps; len(stamps) == 0 {
			delete(r.byTeam, team)
		}
	}
	r.mu.Unlock()
	if old == nil {
		return nil
	}
	return r.table.Delete(old...)
}

func (r *Replays) takeOldLocked(team string) (keys []string) {
	stamps := r.byTeam[team]
	full := len(stamps) >= r.limit
	if !full && (len(stamps) == 0 || time.Since(stamps[0].at) < replayLife+purgeDelay) {
		return nil
	}
	for n := 0; n < purgeBatch && len(stamps) > 0 && (full || time.Since(stamps[0].at) > replayLife); n++ {
		oldest := stamps[0]
		if stamps = stamps[1:]; r.byKey[oldest.key].At.After(oldest.at) {
			continue
		}
		delete(r.byKey, oldest.key)
		keys = append(keys, oldest.key)
	}
	if r.byTeam[team] = stamps; len(stamps) == 0 {
		delete(r.byTeam, team)
	}
	return keys
}
