package auth

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"agentenv/internal/ids"
	"agentenv/internal/records"
)

const maxKeys = 10000 // of one team

// Key is what is stored of an API key, under its hash. The key itself never is.
type Key struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Role Role   `json:"role"`
	Name string `json:"name,omitempty"`
	// Hint is the key's last characters, by which its owner can recognise it.
	Hint      string    `json:"hint"`
	CreatedAt time.Time `json:"createdAt"`
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
}

func (k Key) expired() bool { return !k.ExpiresAt.IsZero() && !time.Now().Before(k.ExpiresAt) }

// KeyTable is where keys are recorded.
func KeyTable(db *records.DB) records.Table[Key] { return records.NewTable[Key](db, "keys") }

// hash needs no salt or stretching, since a key is 160 random bits.
func hash(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// applyKey updates the indexes after a key has been stored, or deleted if now is nil.
func (t *Teams) applyKey(hash string, now *Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old := t.byHash[hash]
	delete(t.byHash, hash)
	delete(t.byID, old.ID)
	delete(t.byTeam[old.Team], hash)
	if now == nil {
		return
	}
	if t.byTeam[now.Team] == nil {
		t.byTeam[now.Team] = map[string]bool{}
	}
	t.byHash[hash] = *now
	t.byID[now.ID] = hash
	t.byTeam[now.Team][hash] = true
}

// CreateKey fills in and stores a key whose team and role are set. It returns the secret, in the form that older E2B clients require.
func (t *Teams) CreateKey(k Key) (_ Key, secret string, err error) {
	secret = "e2b_" + ids.Hex(20)
	k.ID = ids.New()
	k.Hint = secret[len(secret)-4:]
	k.CreatedAt = time.Now().UTC()
	if err := t.keys.Change(func() (string, *Key, error) { return hash(secret), &k, t.checkKey(k) }); err != nil {
		return k, "", err
	}
	return k, secret, nil
}

func (t *Teams) checkKey(k Key) error {
	switch _, err := t.Get(k.Team); {
	case err != nil:
		return err
	case !slices.Contains(roles, k.Role):
		return fmt.Errorf("%w role %.40q: use admin, member or read-only", ErrInvalid, k.Role)
	case k.expired() || len(k.Name) > 128:
		return fmt.Errorf("%w key: it must expire in the future, and have a name of up to 128 bytes", ErrInvalid)
	case len(t.Keys(k.Team)) >= maxKeys:
		return fmt.Errorf("%w key: the team has %d already; revoke some", ErrInvalid, maxKeys)
	}
	return nil
}

// Keys lists a team's keys, oldest first.
func (t *Teams) Keys(team string) []Key {
	t.mu.RLock()
	defer t.mu.RUnlock()
	keys := []Key{}
	for hash := range t.byTeam[team] {
		keys = append(keys, t.byHash[hash])
	}
	slices.SortFunc(keys, func(a, b Key) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) })
	return keys
}

func (t *Teams) find(id string) (hash string, k Key) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.byID[id], t.byHash[t.byID[id]]
}

// Revoke deletes a key of the caller's team. An operator may revoke any team's. No request is accepted with it afterwards.
func (t *Teams) Revoke(who Caller, id string) error {
	return t.keys.Change(func() (string, *Key, error) {
		hash, k := t.find(id)
		if hash == "" || k.Team != who.Team && !who.Operator() {
			return "", nil, fmt.Errorf("that key was %w; give its ID, from agentenv key ls", ErrNotFound)
		}
		return hash, nil, nil
	})
}

func (t *Teams) callerLocked(k Key) (Caller, error) {
	if k.ID == "" || t.deletions[k.Team].gone() {
		return Caller{}, fmt.Errorf("the API key is %w", errNotValid)
	}
	if k.expired() {
		return Caller{}, fmt.Errorf("the API key is %w: it expired at %s", errNotValid, k.ExpiresAt.Format(time.RFC3339))
	}
	return Caller{Team: k.Team, KeyID: k.ID, Role: k.Role}, nil
}

// Identify returns whose key a secret is.
func (t *Teams) Identify(secret string) (Caller, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.callerLocked(t.byHash[hash(secret)])
}

// IdentifyByID is Identify for a key that is known by its ID.
func (t *Teams) IdentifyByID(id string) (Caller, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.callerLocked(t.byHash[t.byID[id]])
}
