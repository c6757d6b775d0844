package sandbox

import (
	"cmp"
	"slices"
)

// Get returns a running or paused sandbox.
func (m *Manager) Get(id string) (Sandbox, error) {
	_, record, _ := m.lookUp(id)
	return record, record.missing(id)
}

// TeamOf returns whose a sandbox is, even a lost one.
func (m *Manager) TeamOf(id string) string {
	_, record, _ := m.lookUp(id)
	return record.Team
}

// NoSandbox is the error for a sandbox that does not exist, or that the caller must not know of.
func NoSandbox(id string) error { return Sandbox{}.missing(id) }

// List returns the running and paused sandboxes that match, in no order.
func (m *Manager) List(match func(*Sandbox) bool) []Sandbox {
	return m.ListWithLost(func(s *Sandbox) bool { return s.State != Lost && match(s) })
}

// ListWithLost is List with the lost sandboxes too.
func (m *Manager) ListWithLost(match func(*Sandbox) bool) []Sandbox {
	m.mu.RLock()
	defer m.mu.RUnlock()
	var list []Sandbox
	for _, e := range m.entries {
		if match(&e.record) {
			list = append(list, e.record)
		}
	}
	return list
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

func (m *Manager) findLocked(p Place) (int, bool) {
	return slices.BinarySearchFunc(m.byStart, p, func(e *entry, p Place) int { return e.record.Place().Compare(p) })
}

// reorderLocked moves an entry to the place of the record that it is about to get.
func (m *Manager) reorderLocked(e *entry, record Sandbox) {
	if i, listed := m.findLocked(e.record.Place()); listed {
		if record.State != absent && record.Place() == e.record.Place() {
			return
		}
		m.byStart = slices.Delete(m.byStart, i, i+1)
	}
	if i, _ := m.findLocked(record.Place()); record.State != absent {
		m.byStart = slices.Insert(m.byStart, i, e)
	}
}

// Page returns up to limit sandboxes that match, the lost ones too, in a direction of 1 or -1 from after or else from that end.
// It looks no further than it has to.
func (m *Manager) Page(match func(*Sandbox) bool, after *Place, direction, limit int) (page []Sandbox) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	i, found := 0, false
	if after != nil {
		i, found = m.findLocked(*after)
	} else if direction < 0 {
		i = len(m.byStart)
	}
	if found || direction < 0 {
		i += direction
	}
	for ; i >= 0 && i < len(m.byStart) && len(page) < limit; i += direction {
		if s := &m.byStart[i].record; match(s) {
			page = append(page, *s)
		}
	}
	return page
}
