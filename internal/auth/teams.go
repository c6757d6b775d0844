package auth

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"agentenv/internal/records"
)

const maxTeams = 10000

// Team owns keys, sandboxes, templates and images.
type Team struct {
	Name      string    `json:"name"`
	Quota     Quota     `json:"quota"`
	CreatedAt time.Time `json:"createdAt,omitzero"`
}

// TeamRecord is how a team is stored.
type TeamRecord struct {
	Team
	// DeletedAt is when the last team of this name was deleted. Without CreatedAt, the record is all that is left of that team.
	DeletedAt time.Time `json:"deletedAt,omitzero"`
}

func (r TeamRecord) exists() bool { return r.DeletedAt.IsZero() || !r.CreatedAt.IsZero() }

// record returns a team as it is to be stored.
func (t *Teams) record(team Team) *TeamRecord { return &TeamRecord{team, t.Deletions()[team.Name].At} }

// Quota bounds a team. Zero is no bound but the host's.
type Quota struct {
	// These three count what runs, builds included.
	Sandboxes int `json:"sandboxes,omitempty"`
	VCPUs     int `json:"vcpus,omitempty"`
	MemoryMiB int `json:"memoryMiB,omitempty"`
	StoredMiB int `json:"storedMiB,omitempty"`
	// VolumeMiB bounds the sum of the sizes of its volumes.
	VolumeMiB int `json:"volumeMiB,omitempty"`
	Builds    int `json:"builds,omitempty"`
	// LifetimeSeconds is how long a sandbox may run without a pause.
	LifetimeSeconds   int `json:"lifetimeSeconds,omitempty"`
	RequestsPerSecond int `json:"requestsPerSecond,omitempty"`
}

// Lifetime is LifetimeSeconds.
func (q Quota) Lifetime() time.Duration { return time.Duration(q.LifetimeSeconds) * time.Second }

func (q Quota) check() error {
	all := []int{q.Sandboxes, q.VCPUs, q.MemoryMiB, q.StoredMiB, q.VolumeMiB, q.Builds, q.LifetimeSeconds, q.RequestsPerSecond}
	if slices.Min(all) < 0 || slices.Max(all) > 1<<30 {
		return fmt.Errorf("%w quota: each must be from 0, for no limit, to %d", ErrInvalid, 1<<30)
	}
	return nil
}

// Teams is the teams and their keys.
type Teams struct {
	teams records.Keeper[TeamRecord]
	keys  records.Keeper[Key]

	mu        sync.RWMutex
	byName    map[string]Team
	deletions map[string]Deletion
	byHash    map[string]Key
	// These two have hashes of keys.
	byID   map[string]string
	byTeam map[string]map[string]bool
}

// TeamTable is where teams are recorded.
func TeamTable(db *records.DB) records.Table[TeamRecord] {
	return records.NewTable[TeamRecord](db, "teams")
}

// Open loads the teams and keys of a host on its own.
func Open(db *records.DB) (*Teams, error) {
	return OpenWith(records.Keep(TeamTable(db)), records.Keep(KeyTable(db)))
}

// OpenWith follows teams and keys wherever they are kept.
func OpenWith(teams records.Keeper[TeamRecord], keys records.Keeper[Key]) (*Teams, error) {
	t := &Teams{
		teams: teams, keys: keys, byName: map[string]Team{DefaultTeam: {Name: DefaultTeam}}, deletions: map[string]Deletion{},
		byHash: map[string]Key{}, byID: map[string]string{}, byTeam: map[string]map[string]bool{},
	}
	return t, errors.Join(teams.Follow(t.applyTeam), keys.Follow(t.applyKey))
}

func (t *Teams) applyTeam(name string, now *TeamRecord) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byName, name)
	delete(t.deletions, name)
	if now == nil {
		return
	}
	if now.exists() {
		t.byName[name] = now.Team
	}
	if !now.DeletedAt.IsZero() {
		t.deletions[name] = Deletion{now.DeletedAt, now.exists()}
	}
}

// MergeFrom moves the teams and keys of a host that joins a cluster into the cluster. A team that both have keeps the cluster's quota, if it has one, and the keys of both.
func (t *Teams) MergeFrom(db *records.DB) error {
	if err := records.Drain(TeamTable(db), func(name string, own TeamRecord) error {
		if !own.exists() { // or it would delete the cluster's team of that name
			return nil
		}
		return t.teams.Change(func() (string, *TeamRecord, error) {
			team := own.Team
			if theirs, err := t.Get(name); err == nil {
				team = theirs
				team.Quota = cmp.Or(theirs.Quota, own.Quota)
			}
			return name, t.record(team), nil
		})
	}); err != nil {
		return err
	}
	return records.Drain(KeyTable(db), func(hash string, k Key) error {
		return t.keys.Change(func() (string, *Key, error) { return hash, &k, nil })
	})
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

// Quota returns a team's quota, which is zero if there is no such team.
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

// validTeam has no dot, since "team/template" would then read as a reference to a registry.
var validTeam = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,62}$`)

// Create adds a team.
func (t *Teams) Create(name string, quota Quota) (Team, error) {
	team := Team{Name: name, Quota: quota, CreatedAt: time.Now().UTC()}
	return team, t.teams.Change(func() (string, *TeamRecord, error) {
		_, missing := t.Get(name)
		switch {
		case !validTeam.MatchString(name) || name == SharedTeam || name == "localhost":
			return "", nil, fmt.Errorf("%w team name %.64q: use up to 63 lower-case letters, digits, hyphens and underscores, but not %q or %q", ErrInvalid, name, SharedTeam, "localhost")
		case missing == nil:
			return "", nil, fmt.Errorf("team %q %w", name, ErrExists)
		case len(t.List()) >= maxTeams:
			return "", nil, fmt.Errorf("%w team: there are %d already", ErrInvalid, maxTeams)
		}
		return name, t.record(team), quota.check()
	})
}

// SetQuota replaces a team's quota. Sandboxes that run already are not stopped.
func (t *Teams) SetQuota(name string, quota Quota) (team Team, err error) {
	err = t.teams.Change(func() (_ string, _ *TeamRecord, err error) {
		team, err = t.Get(name)
		team.Quota = quota
		return name, t.record(team), cmp.Or(err, quota.check())
	})
	return team, err
}
