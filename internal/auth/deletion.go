package auth

import (
	"errors"
	"fmt"
	"maps"
	"time"
)

// Deletion is the latest end of a team of some name. What is dated before it belongs to that team, and not to a later one.
// It stays on record for good, so that a node which has been away for any time learns of it.
type Deletion struct {
	At time.Time
	// Replaced says that the name has been given to a new team since.
	Replaced bool
}

func (d Deletion) gone() bool { return !d.At.IsZero() && !d.Replaced }

// Covers reports whether something of this name's, made or used at a time, has to go.
func (d Deletion) Covers(at time.Time) bool { return d.gone() || at.Before(d.At) }

// Delete ends a team, whose keys stop working at once. Deleting what it owns is left to the caller. It may be repeated.
func (t *Teams) Delete(name string) error {
	if name == DefaultTeam {
		return fmt.Errorf("%w team: %q cannot be deleted", ErrInvalid, name)
	}
	return t.teams.Change(func() (string, *TeamRecord, error) {
		if _, err := t.Get(name); err != nil && !t.Deletions()[name].gone() {
			return "", nil, err
		}
		return name, &TeamRecord{Team{Name: name}, time.Now().UTC()}, nil
	})
}

// Deletions returns them by the teams' names.
func (t *Teams) Deletions() map[string]Deletion {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return maps.Clone(t.deletions)
}

var errNothingToDo = errors.New("the key is gone, or its team has been made again")

// RevokeDeleted removes the keys of a deleted team.
func (t *Teams) RevokeDeleted(name string) error {
	for _, k := range t.Keys(name) {
		if err := t.keys.Change(func() (string, *Key, error) {
			hash, _ := t.find(k.ID)
			if hash == "" || !t.Deletions()[name].gone() {
				return "", nil, errNothingToDo
			}
			return hash, nil, nil
		}); err != nil && !errors.Is(err, errNothingToDo) {
			return err
		}
	}
	return nil
}

// Tenant is the name under which the image cache keeps a team's images and logins. No two teams get the same one.
func (t *Teams) Tenant(name string) string {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if d := t.deletions[name]; d.Replaced {
		return fmt.Sprint(name, ".", d.At.UnixNano())
	}
	return name
}
