package sandbox

import "iter"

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

// Select is that of the Index, over this host's records.
func (m *Manager) Select(q Query) iter.Seq[*Sandbox] { return m.index.Select(q) }

// Count returns how many sandboxes are in a state.
func (m *Manager) Count(state State) int { return m.index.Count(state, "", "") }

// CountOf returns how many running and paused sandboxes a team, or with none every team, has of a template, or with none of any.
func (m *Manager) CountOf(team, templateID string) int {
	return m.index.Count(Running, team, templateID) + m.index.Count(Paused, team, templateID)
}

// Running returns the sandboxes that run.
func (m *Manager) Running() []Sandbox { return m.collect(Query{States: []State{Running}}, nil) }

// OfTeam returns a team's sandboxes, the lost ones too.
func (m *Manager) OfTeam(team string) []Sandbox { return m.collect(Query{Team: team}, nil) }

// List returns the running and paused sandboxes that match. It looks at them all, though with no lock held.
func (m *Manager) List(match func(*Sandbox) bool) []Sandbox {
	return m.collect(Query{States: Existing}, match)
}

// ListWithLost is List with the lost sandboxes too.
func (m *Manager) ListWithLost(match func(*Sandbox) bool) []Sandbox { return m.collect(Query{}, match) }

func (m *Manager) collect(q Query, match func(*Sandbox) bool) (list []Sandbox) {
	for s := range m.Select(q) {
		if match == nil || match(s) {
			list = append(list, *s)
		}
	}
	return list
}

// reindex makes the index agree with a record.
func (m *Manager) reindex(record Sandbox) {
	if record.Gone() {
		m.index.Remove(record.ID)
		return
	}
	m.index.Put(&record)
}
