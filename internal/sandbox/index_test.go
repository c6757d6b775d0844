package sandbox

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// TestTheIndexAgreesWithAScan changes records at random, also in the middle of each search.
func TestTheIndexAgreesWithAScan(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	one := func(of ...string) string { return of[r.IntN(len(of))] }
	metadata := func() map[string]string {
		return []map[string]string{nil, nil, {"": ""}, {"a": one("", "1")}, {"a": one("", "1"), "b": "2"}}[r.IntN(5)]
	}
	var x Index
	all := map[string]*Sandbox{}
	change := func() {
		s := &Sandbox{ID: fmt.Sprint(r.IntN(300)), State: AllStates[r.IntN(3)], StartedAt: time.Unix(r.Int64N(30), 0)}
		s.Spec = Spec{Team: one("a", "b"), TemplateID: one("t", "u"), Request: one("", "k 1", "k 2", "l 1"), Metadata: metadata()}
		if r.IntN(4) == 0 {
			x.Remove(s.ID)
			delete(all, s.ID)
			return
		}
		x.Put(s)
		all[s.ID] = s
	}
	for range 3000 {
		change()
		q := Query{
			States: [][]State{nil, Existing, {Lost}, {Paused, Paused}}[r.IntN(4)], Team: one("", "a"), TemplateID: one("", "t"),
			RequestKey: one("", "", "k"), Metadata: metadata(), NewestFirst: r.IntN(2) == 0,
			StartedAfter: []time.Time{{}, {}, time.Unix(r.Int64N(30), 0), time.Unix(1<<37, 0)}[r.IntN(4)],
		}
		if r.IntN(2) == 0 {
			q.After = &Place{r.Int64N(30) * int64(time.Second), fmt.Sprint(r.IntN(300))}
		}
		want := slices.SortedFunc(maps.Values(all), func(a, b *Sandbox) int { return q.direction() * a.Place().Compare(b.Place()) })
		paused := slices.DeleteFunc(slices.Clone(want), func(s *Sandbox) bool {
			return !(&Query{States: []State{Paused}, Team: q.Team, TemplateID: q.TemplateID}).Matches(s)
		})
		if got := x.Count(Paused, q.Team, q.TemplateID); got != len(paused) {
			t.Fatalf("%+v counts %d paused, want %d", q, got, len(paused))
		}
		want = slices.DeleteFunc(want, func(s *Sandbox) bool {
			return !q.Matches(s) || q.After != nil && q.direction()*s.Place().Compare(*q.After) <= 0
		})
		var got []*Sandbox
		for s := range x.Select(q) {
			got = append(got, s)
			change()
		}
		if !slices.Equal(got, want) {
			t.Fatalf("%+v selects %d records, want %d, or in another order", q, len(got), len(want))
		}
	}
	for id := range all {
		x.Remove(id)
	}
	if left := x.rows.Len() + len(x.counts) + len(x.byID); left != 0 {
		t.Errorf("%d things are left in an empty index", left)
	}
}

// BenchmarkIndex resumes and pauses the oldest of many records, alone and with a search before each change, which makes that copy nodes.
func BenchmarkIndex(b *testing.B) {
	for _, count := range []int{1000, 100000} {
		var x Index
		put := func(i int) {
			id := fmt.Sprint(i % count)
			x.Put(&Sandbox{ID: id, State: Existing[i/count%2], StartedAt: time.Now(), Spec: Spec{Team: "team", TemplateID: "base", Metadata: map[string]string{"task": id}}})
		}
		next := 0
		for ; next < count; next++ {
			put(next)
		}
		for _, searches := range []bool{false, true} {
			b.Run(fmt.Sprintf("change/searches=%v/%d", searches, count), func(b *testing.B) {
				for ; b.Loop(); next++ {
					if put(next); searches {
						x.Select(Query{})(func(*Sandbox) bool { return false })
					}
				}
			})
		}
		b.Run(fmt.Sprint("count/", count), func(b *testing.B) {
			for b.Loop() {
				x.Count(Paused, "", "")
			}
		})
	}
}
