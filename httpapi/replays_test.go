package httpapi

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/records"
)

// openOldReplays loads count answers of a team, the first of which is as old as age and each later one a millisecond younger.
func openOldReplays(t testing.TB, count int, age time.Duration) (*Replays, *records.DB) {
	db, err := records.Open(filepath.Join(t.TempDir(), "records.db"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = db.Close() })
	var writers errgroup.Group
	writers.SetLimit(5000)
	for i, first := 0, time.Now().Add(-age); i < count; i++ {
		key, at := fmt.Sprint("team/", i), first.Add(time.Duration(i)*time.Millisecond)
		writers.Go(func() error {
			return ReplayTable(db).Put(key, Replay{"request", &Connection{EnvdAccessToken: "old"}, at})
		})
	}
	if err := writers.Wait(); err != nil {
		t.Fatal(err)
	}
	r, err := OpenReplays(db)
	if err != nil {
		t.Fatal(err)
	}
	return r, db
}

func expectReplay(t testing.TB, r *Replays, key, want string) {
	t.Helper()
	answer, err := r.once(key, "request", func() (Connection, error) { return Connection{EnvdAccessToken: "new"}, nil })
	if err != nil || answer.EnvdAccessToken != want {
		t.Fatalf("%s gave %+v, %v; want the %s answer", key, answer, err, want)
	}
}

func expectReplaysKept(t *testing.T, r *Replays, db *records.DB, want int) {
	t.Helper()
	if stored, err := ReplayTable(db).All(); err != nil || len(stored) != want || len(r.byKey) != want {
		t.Fatalf("%d answers are on disk and %d in memory, want %d: %v", len(stored), len(r.byKey), want, err)
	}
}

func TestOldAnswersGoInBatches(t *testing.T) {
	r, db := openOldReplays(t, 2*purgeBatch+1, 2*replayLife)
	expectReplay(t, r, "team/512", "new")
	expectReplaysKept(t, r, db, 1)
	expectReplay(t, r, "team/512", "new") // the key's old place in the queue must not take its new answer
	expectReplaysKept(t, r, db, 1)
}

func TestAnotherTeamsCreatesPurgeAnIdleTeam(t *testing.T) {
	r, db := openOldReplays(t, 10, 2*replayLife)
	expectReplay(t, r, "busy/1", "new")
	expectReplaysKept(t, r, db, 1)
}

func TestATeamKeepsOnlyItsNewestAnswers(t *testing.T) {
	r, db := openOldReplays(t, 300, time.Hour)
	r.limit = 301
	expectReplay(t, r, "team/0", "old")
	expectReplay(t, r, "team/a", "new")
	expectReplay(t, r, "team/b", "new")
	expectReplaysKept(t, r, db, 302-purgeBatch)
	expectReplay(t, r, "team/299", "old")
}

// BenchmarkReplays shows that a repeated key, with the look for old answers, costs the same however many there are.
func BenchmarkReplays(b *testing.B) {
	for _, count := range []int{1000, maxReplays - 1} {
		r, _ := openOldReplays(b, count, time.Hour)
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				expectReplay(b, r, "team/500", "old")
			}
		})
	}
}
