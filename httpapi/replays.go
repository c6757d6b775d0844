package httpapi

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"sync"
	"time"

	"agentenv/records"
)

// replayLife is how long the answer to a create with an Idempotency-Key is kept.
const replayLife = 24 * time.Hour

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

	mu        sync.Mutex
	byKey     map[string]Replay
	lastPurge time.Time
}

// ReplayTable is where the answers are recorded.
func ReplayTable(db *records.DB) records.Table[Replay] {
	return records.NewTable[Replay](db, "replays")
}

// OpenReplays loads the stored answers.
func OpenReplays(db *records.DB) (r *Replays, err error) {
	r = &Replays{table: ReplayTable(db)}
	r.byKey, err = r.table.All()
	return r, err
}

// fingerprint identifies a request whatever the order of its JSON's keys.
func fingerprint(key string, request any) string {
	canonical, _ := json.Marshal(request) // it was decoded from JSON
	return fmt.Sprintf("%s %x", key, sha256.Sum256(canonical))
}

// once returns the answer stored under key, or else calls create and stores that.
func (r *Replays) once(key, request string, create func() (Connection, error)) (Connection, error) {
	r.purge()
	r.mu.Lock()
	earlier, seen := r.byKey[key]
	if !seen {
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
	if r.byKey[key] = outcome; err != nil {
		delete(r.byKey, key)
	}
	return answer, err
}

func (r *Replays) purge() {
	var old []string
	r.mu.Lock()
	if time.Since(r.lastPurge) > time.Hour {
		r.lastPurge = time.Now()
		for key, stored := range r.byKey {
			if time.Since(stored.At) > replayLife {
				old = append(old, key)
				delete(r.byKey, key)
			}
		}
	}
	r.mu.Unlock()
	if old != nil {
		if err := r.table.Delete(old...); err != nil {
			slog.Warn("cannot delete old answers to creates", "error", err)
		}
	}
}
