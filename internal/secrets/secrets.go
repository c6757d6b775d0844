// Package secrets keeps the values that header rules put into a guest's requests, and the keys that protect them.
// A value is stored only sealed, and nothing but Store.Value gives it back.
package secrets

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/ids"
	"agentenv/internal/records"
)

const (
	idPrefix = "sec_"

	maxValue = 64 << 10
	// Every node has all secrets in its memory, so these bound each team's.
	maxSecrets, maxTeamBytes = 10000, 32 << 20

	maxMetadataEntries, maxMetadataKey, maxMetadataValue, maxMetadataBytes = 32, 128, 1024, 8192
)

// Secret is a secret's record. Only its latest value is kept.
type Secret struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Name string `json:"name"`
	// Random, if set, is what placeholders have in place of the name.
	Random    string            `json:"random,omitempty"`
	Version   int64             `json:"version"`
	Sealed    string            `json:"sealed"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	CreatedAt time.Time         `json:"createdAt"`
	UpdatedAt time.Time         `json:"updatedAt"`
}

func (s Secret) key() string { return s.Team + "/" + s.Name }

// Placeholder returns the text that stands for the value in a rule.
func (s Secret) Placeholder() string { return secretPrefix + cmp.Or(s.Random, s.Name) + "}" }

func (s Secret) size() int {
	size := len(s.Sealed)
	for key, value := range s.Metadata {
		size += len(key) + len(value)
	}
	return size
}

// Table is where a host on its own has its secrets, by team and name.
func Table(db *records.DB) records.Table[Secret] { return records.NewTable[Secret](db, "secrets") }

// Store has the secrets of all teams.
type Store struct {
	vault  *Vault
	keeper records.Keeper[Secret]

	mu sync.RWMutex
	// byTeam has each of a team's secrets under its ID, its name and its random reference, which cannot be mistaken for each other.
	byTeam map[string]map[string]Secret
}

// Open follows the secrets wherever they are kept.
func Open(keeper records.Keeper[Secret], vault *Vault) (*Store, error) {
	s := &Store{vault: vault, keeper: keeper, byTeam: map[string]map[string]Secret{}}
	return s, keeper.Follow(s.apply)
}

func (s *Store) apply(key string, now *Secret) {
	s.mu.Lock()
	defer s.mu.Unlock()
	team, name, _ := strings.Cut(key, "/")
	if s.byTeam[team] == nil {
		s.byTeam[team] = map[string]Secret{}
	}
	own := s.byTeam[team]
	for _, reference := range []string{own[name].ID, own[name].Random, name} {
		delete(own, reference)
	}
	if now != nil {
		own[now.ID], own[name], own[cmp.Or(now.Random, name)] = *now, *now, *now
	}
}

// Get takes a secret's ID or its name.
func (s *Store) Get(team, reference string) (Secret, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if secret, found := s.byTeam[team][strings.ToLower(reference)]; found {
		return secret, nil
	}
	return Secret{}, notFound(reference)
}

func notFound(reference string) error {
	return fmt.Errorf("secret %.140q was %w", reference, auth.ErrNotFound)
}

// List returns a team's secrets, in no order.
func (s *Store) List(team string) (list []Secret) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for reference, secret := range s.byTeam[team] {
		if reference == secret.ID {
			list = append(list, secret)
		}
	}
	return list
}

// Value returns what a placeholder's name stands for. A secret with a random reference does not answer to its name.
func (s *Store) Value(team, name string) (string, error) {
	secret, err := s.Get(team, name)
	if err != nil || name != cmp.Or(secret.Random, secret.Name) {
		return "", notFound(name)
	}
	value, err := s.vault.Unseal(secret.ID, secret.Sealed)
	if err != nil {
		return "", fmt.Errorf("open the secret %q: %w", name, err)
	}
	return value, nil
}

// Create adds a secret. With random, a placeholder must have a reference that nobody can guess.
func (s *Store) Create(team, name, value string, metadata map[string]string, random bool) (secret Secret, err error) {
	secret = Secret{ID: idPrefix + ids.New(), Team: team, Name: strings.ToLower(name), CreatedAt: time.Now().UTC()}
	if !validName.MatchString(name) || strings.HasPrefix(secret.Name, idPrefix) {
		return secret, fmt.Errorf("%w name of a secret: use up to 128 letters, digits, hyphens and underscores, and do not start with %s", auth.ErrInvalid, idPrefix)
	}
	if random {
		secret.Random = randomPrefix + ids.Hex(16)
	}
	if secret, err = s.revise(secret, value, metadata); err != nil {
		return secret, err
	}
	secret.UpdatedAt = secret.CreatedAt
	return secret, s.keeper.Change(func() (string, *Secret, error) {
		if _, missing := s.Get(team, name); missing == nil {
			return "", nil, fmt.Errorf("secret %q %w", secret.Name, auth.ErrExists)
		}
		return secret.key(), &secret, s.checkRoom(secret)
	})
}

// Update gives a secret a new value, and new metadata unless that is nil.
func (s *Store) Update(team, reference, value string, metadata map[string]string) (secret Secret, err error) {
	if _, err := s.vault.current(); err != nil { // making a keyring is a change too, and so cannot be part of this one
		return secret, err
	}
	err = s.keeper.Change(func() (_ string, _ *Secret, err error) {
		if secret, err = s.Get(team, reference); err != nil {
			return "", nil, err
		}
		if secret, err = s.revise(secret, value, metadata); err != nil {
			return "", nil, err
		}
		return secret.key(), &secret, s.checkRoom(secret)
	})
	return secret, err
}

// revise returns a secret's next version.
func (s *Store) revise(secret Secret, value string, metadata map[string]string) (_ Secret, err error) {
	if len(value) > maxValue {
		return secret, fmt.Errorf("%w value of a secret: it has %d bytes, and the limit is %d", auth.ErrInvalid, len(value), maxValue)
	}
	if err := checkMetadata(metadata); err != nil {
		return secret, err
	}
	if metadata != nil {
		secret.Metadata = metadata
	}
	secret.Version++
	secret.UpdatedAt = time.Now().UTC()
	secret.Sealed, err = s.vault.Seal(secret.ID, value)
	return secret, err
}

func checkMetadata(metadata map[string]string) error {
	tooLong := slices.ContainsFunc(slices.Collect(maps.Keys(metadata)), func(key string) bool {
		return len(key) > maxMetadataKey || len(metadata[key]) > maxMetadataValue
	})
	if tooLong || len(metadata) > maxMetadataEntries || (Secret{Metadata: metadata}).size() > maxMetadataBytes {
		return fmt.Errorf("%w metadata of a secret: it can have %d entries and %d bytes, with up to %d in a key and %d in a value",
			auth.ErrInvalid, maxMetadataEntries, maxMetadataBytes, maxMetadataKey, maxMetadataValue)
	}
	return nil
}

func (s *Store) checkRoom(added Secret) error {
	count, size := 1, added.size()
	for _, other := range s.List(added.Team) {
		if other.ID != added.ID {
			count++
			size += other.size()
		}
	}
	if count > maxSecrets || size > maxTeamBytes {
		return fmt.Errorf("%w: a team can have %d secrets, of %d MiB together; delete some", auth.ErrForbidden, maxSecrets, maxTeamBytes>>20)
	}
	return nil
}

// Delete removes a secret. Requests that need it fail from then on.
func (s *Store) Delete(team, reference string) error {
	return s.keeper.Change(func() (string, *Secret, error) {
		secret, err := s.Get(team, reference)
		return secret.key(), nil, err
	})
}

// HasAny reports whether a team has a secret.
func (s *Store) HasAny(team string) bool { return len(s.List(team)) > 0 }

// DeleteAll removes a team's secrets, for as long as wanted says so.
func (s *Store) DeleteAll(team string, wanted func() bool) error {
	for _, secret := range s.List(team) {
		if !wanted() {
			break
		}
		if err := s.Delete(team, secret.ID); err != nil && !errors.Is(err, auth.ErrNotFound) {
			return err
		}
	}
	return nil
}

// MergeFrom moves the secrets of a host that joins a cluster into the cluster. A name that is taken gets the suffix.
func (s *Store) MergeFrom(db *records.DB, suffix string) error {
	return records.Drain(Table(db), func(_ string, own Secret) error {
		return s.keeper.Change(func() (string, *Secret, error) {
			moved := own
			for other, err := s.Get(own.Team, moved.Name); err == nil && other.ID != own.ID; other, err = s.Get(own.Team, moved.Name) {
				moved.Name += suffix
			}
			return moved.key(), &moved, nil
		})
	})
}
