package sandbox

import (
	"cmp"
	"hash/maphash"
	"iter"
	"math"
	"slices"
	"sync"

	"github.com/tidwall/btree"
)

// nodeDegree keeps the nodes small, since the first change after a search copies each one that it touches.
const nodeDegree = 8

// Index finds records without looking at the others. A search reads a copy-on-write view, so it holds up no change.
// The zero value is empty.
type Index struct {
	mu         sync.Mutex
	byID       map[string]*Sandbox
	rows       *btree.BTreeG[row]
	counts     map[uint64]int // by the hash of a term
	footprints map[string]int // of the records, by team
}

// term is a set of records that the index lists together, in the order of their Place.
type term struct {
	state                                     State
	team, template, requestKey, name, content string
	metadata                                  bool
}

var termSeed = maphash.MakeSeed()

// hash stands for the term in the index. A collision is harmless, since a search checks each record that it finds.
func (t term) hash() uint64 { return maphash.Comparable(termSeed, t) }

// terms returns the hashes of the terms that the record is listed under.
func (s *Sandbox) terms() []uint64 {
	all := []term{{}, {team: s.Team}, {template: s.TemplateID}, {team: s.Team, template: s.TemplateID}, {requestKey: s.requestKey()}}
	for name, content := range s.Metadata {
		all = append(all, term{metadata: true, name: name, content: content})
	}
	hashes := make([]uint64, len(all))
	for i, t := range all {
		t.state = s.State
		hashes[i] = t.hash()
	}
	slices.Sort(hashes)
	return slices.Compact(hashes)
}

// row lists a record under a term.
type row struct {
	term     uint64
	unixNano int64
	record   *Sandbox
}

func (r row) comparePlace(other row) int {
	if r.unixNano != other.unixNano {
		return cmp.Compare(r.unixNano, other.unixNano)
	}
	return cmp.Compare(r.record.ID, other.record.ID)
}

func (r row) less(other row) bool {
	if r.term != other.term {
		return r.term < other.term
	}
	return r.comparePlace(other) < 0
}

// Put lists a record in place of any with its ID. Nobody may change it afterwards.
func (x *Index) Put(s *Sandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.rows == nil {
		x.byID, x.counts, x.footprints = map[string]*Sandbox{}, map[uint64]int{}, map[string]int{}
		x.rows = btree.NewBTreeGOptions(row.less, btree.Options{NoLocks: true, Degree: nodeDegree})
	}
	x.removeLocked(s.ID)
	x.byID[s.ID] = s
	x.footprints[s.Team] += s.footprint()
	for _, t := range s.terms() {
		x.rows.Set(row{t, s.StartedAt.UnixNano(), s})
		x.counts[t]++
	}
}

// Remove drops a record, if it is there.
func (x *Index) Remove(id string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.removeLocked(id)
}

func (x *Index) removeLocked(id string) {
	s := x.byID[id]
	if s == nil {
		return
	}
	delete(x.byID, id)
	x.footprints[s.Team] -= s.footprint()
	for _, t := range s.terms() {
		x.rows.Delete(row{t, s.StartedAt.UnixNano(), s})
		x.counts[t]--
		if x.counts[t] == 0 {
			delete(x.counts, t)
		}
	}
}

// Count returns how many records in a state have a team and a template. An empty one stands for any.
func (x *Index) Count(state State, team, templateID string) int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.counts[term{state: state, team: team, template: templateID}.hash()]
}

// CountExisting is Count of the running and the paused records together.
func (x *Index) CountExisting(team, templateID string) int {
	return x.Count(Running, team, templateID) + x.Count(Paused, team, templateID)
}

// List returns copies of the records that a query selects and that match, which may be nil, accepts.
func (x *Index) List(q Query, match func(*Sandbox) bool) (list []Sandbox) {
	for s := range x.Select(q) {
		if match == nil || match(s) {
			list = append(list, *s)
		}
	}
	return list
}

// narrowest returns a view of the rows, and for each state that the query wants the smallest term that has all its matches.
func (x *Index) narrowest(q *Query) (view *btree.BTreeG[row], terms []uint64) {
	candidates := []term{{team: q.Team, template: q.TemplateID}, {requestKey: q.RequestKey}}
	for name, content := range q.Metadata {
		candidates = append(candidates, term{metadata: true, name: name, content: content})
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, state := range AllStates {
		best, fewest := uint64(0), math.MaxInt
		for _, t := range candidates {
			t.state = state
			if hash := t.hash(); x.counts[hash] < fewest {
				best, fewest = hash, x.counts[hash]
			}
		}
		if fewest > 0 && q.wants(state) {
			terms = append(terms, best)
		}
	}
	if terms == nil {
		return nil, nil
	}
	return x.rows.Copy(), terms
}

// Select yields the records that a query matches, in its order and as they were when the loop began. They must not be changed.
func (x *Index) Select(q Query) iter.Seq[*Sandbox] {
	return func(yield func(*Sandbox) bool) {
		view, terms := x.narrowest(&q)
		var walks []*walk
		for _, t := range terms {
			if w := (&walk{rows: view.Iter(), term: t, query: &q}); w.begin() {
				walks = append(walks, w)
			}
		}
		for len(walks) > 0 {
			w := slices.MinFunc(walks, func(a, b *walk) int { return q.direction() * a.rows.Item().comparePlace(b.rows.Item()) })
			if s := w.rows.Item().record; q.Matches(s) && !yield(s) {
				return
			}
			if !w.step() {
				walks = slices.DeleteFunc(walks, func(other *walk) bool { return other == w })
			}
		}
	}
}

// walk goes through the rows of one term in a query's order. Its methods report whether it stands on one.
type walk struct {
	rows  btree.IterG[row]
	term  uint64
	query *Query
}

func (w *walk) begin() bool {
	q := w.query
	from := Place{UnixNano: q.earliest()}
	if q.NewestFirst {
		from.UnixNano = math.MaxInt64
	}
	resumes := q.After != nil && q.direction()*q.After.Compare(from) > 0
	if resumes {
		from = *q.After
	}
	pivot := row{w.term, from.UnixNano, &Sandbox{ID: from.ID}}
	switch found := w.rows.Seek(pivot); {
	case !found:
		return q.NewestFirst && w.rows.Last() && w.within()
	case q.NewestFirst, resumes && !pivot.less(w.rows.Item()):
		return w.step()
	}
	return w.within()
}

func (w *walk) step() bool {
	if w.query.NewestFirst {
		return w.rows.Prev() && w.within()
	}
	return w.rows.Next() && w.within()
}

func (w *walk) within() bool {
	r := w.rows.Item()
	return r.term == w.term && r.unixNano >= w.query.earliest()
}
