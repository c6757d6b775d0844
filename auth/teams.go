package auth

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"agentenv/records"
)

const maxTeams = 10000

// Team owns keys, sandboxes, templates and images.
type Team struct {
	Name      string    `json:"name"`
	Quota     Quota     `json:"quota"`
	CreatedAt time.Time `json:"createdAt,omitzero"`
}

// Quota bounds a team. Zero is no bound but the host's.
type Quota struct {
	// These three count what runs, builds included.
	Sandboxes int `json:"sandboxes,omitempty"`
	VCPUs     int `json:"vcpus,omitempty"`
	MemoryMiB int `json:"memoryMiB,omitempty"`
	StoredMiB int `json:"storedMiB,omitempty"`
	Builds    int `json:"builds,omitempty"`
	// LifetimeSeconds is how long a sandbox may run without a pause.
	LifetimeSeconds   int `json:"lifetimeSeconds,omitempty"`
	RequestsPerSecond int `json:"requestsPerSecond,omitempty"`
}

// Lifetime is LifetimeSeconds.
func (q Quota) Lifetime() time.Duration { return time.Duration(q.LifetimeSeconds) * time.Second }

func (q Quota) check() error {
	all := []int{q.Sandboxes, q.VCPUs, q.MemoryMiB, q.StoredMiB, q.Builds, q.LifetimeSeconds, q.RequestsPerSecond}
	if slices.Min(all) < 0 || slices.Max(all) > 1<<30 {
		return fmt.Errorf("%w quota: each must be from 0, for no limit, to %d", ErrInvalid, 1<<30)
	}
	return nil
}

// Teams is the teams and their keys.
type Teams struct {
	teamTable records.Table[Team]
	keyTable  records.Table[Key]

	// writing is held through each change, so that mu need not be held across I/O.
	writing sync.Mutex
	mu      sync.RWMutex
	byName  map[string]Team
	byHash  map[string]Key
}

// TeamTable is where teams are recorded.
func TeamTable(db *records.DB) records.Table[Team] { return records.NewTable[Team](db, "teams") }

// Open loads the teams and keys.
func Open(db *records.DB) (t *Teams, err error) {
	t = &Teams{teamTable: TeamTable(db), keyTable: KeyTable(db)}
	if t.byName, err = t.teamTable.All(); err != nil {
		return nil, err
	}
	t.byName[DefaultTeam] = cmp.Or(t.byName[DefaultTeam], Team{Name: DefaultTeam})
	t.byHash, err = t.keyTable.All()
	return t, err
}

// NoTeam is the error for a team that does not exist, or that the caller must not know of.
func NoTeam(name string) error { return fmt.Errorf("team %.64q was %w", name, ErrNotFound) }

// Get returns a team.
func (t *Teams) Get(name string) (Team, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if team, ok := t.byName[name]; ok {
		return team, nil
	}
	return Team{}, NoTeam(name)
}

// Quota returns a team's.
func (t *Teams) Quota(name string) Quota {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.byName[name].Quota
}

// List returns the teams by name.
func (t *Teams) List() []Team {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.SortedFunc(maps.Values(t.byName), func(a, b Team) int { return cmp.Compare(a.Name, b.Name) })
}

// A dot would make the team's name a registry's in a reference.
var validTeam = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,62}$`)

// Create adds a team.
func (t *Teams) Create(name string, quota Quota) (Team, error) {
	t.writing.Lock()
	defer t.writing.Unlock()
	_, missing := t.Get(name)
	switch {
	case !validTeam.MatchString(name) || name == SharedTeam || name == "localhost":
		return Team{}, fmt.Errorf("%w team name %.64q: use up to 63 lower-case letters, digits, hyphens and underscores, but not %q or %q", ErrInvalid, name, SharedTeam, "localhost")
	case missing == nil:
		return Team{}, fmt.Errorf("team %q %w", name, ErrExists)
	case len(t.byName) >= maxTeams:
		return Team{}, fmt.Errorf("%w team: there are %d already", ErrInvalid, maxTeams)
	}
	return t.put(Team{name, quota, time.Now().UTC()})
}

// SetQuota replaces a team's. What runs already is not stopped.
func (t *Teams) SetQuota(name string, quota Quota) (Team, error) {
	t.writing.Lock()
	defer t.writing.Unlock()
	team, err := t.Get(name)
	if err != nil {
		return team, err
	}
	team.Quota = quota
	return t.put(team)
}

func (t *Teams) put(team Team) (Team, error) {
	if err := team.Quota.check(); err != nil {
		return team, err
	}
	if err := t.teamTable.Put(team.Name, team); err != nil {
		return team, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byName[team.Name] = team
	return team, nil
}
