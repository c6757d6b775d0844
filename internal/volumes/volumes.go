// Package volumes has the records of volumes: their names, owners, sizes and places. The volume service has their files.
package volumes

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/auth"
	"agentenv/internal/ids"
	"agentenv/internal/records"
)

// The limits of a volume's size, and of a team's number of them.
const (
	MinSizeMiB = 1
	MaxSizeMiB = 16 << 20
	maxVolumes = 10000
)

// State says how a record stands to the volume's files. Files are deleted only for a record that says so, and never for a missing one.
type State string

// The states of a volume. Users see only those that are ready.
const (
	Creating State = "creating"
	Ready    State = "ready"
	Deleting State = "deleting"
)

// Volume is a volume's record.
type Volume struct {
	ID      string `json:"id"`
	Team    string `json:"team"`
	Name    string `json:"name"`
	State   State  `json:"state"`
	SizeMiB int    `json:"sizeMiB"`
	// Node has the files. It is empty on a host that is not in a cluster.
	Node string `json:"node,omitempty"`
	// TokenKey signs the volume's tokens.
	TokenKey  string    `json:"tokenKey"`
	CreatedAt time.Time `json:"createdAt"`
}

// Token opens the volume's content with the rights of an API key, for as long as that is valid. The local socket has no key ID.
func (v Volume) Token(keyID string) string {
	mac := hmac.New(sha256.New, []byte(v.TokenKey))
	mac.Write([]byte(keyID))
	return keyID + "." + hex.EncodeToString(mac.Sum(nil))
}

// CheckToken returns the ID of the key that a token was made for.
func (v Volume) CheckToken(token string) (keyID string, valid bool) {
	keyID, _, _ = strings.Cut(token, ".")
	return keyID, v.TokenKey != "" && hmac.Equal([]byte(token), []byte(v.Token(keyID)))
}

// Table is where a host on its own has its volumes, by ID.
func Table(db *records.DB) records.Table[Volume] { return records.NewTable[Volume](db, "volumes") }

// Catalog has the records of all teams' volumes.
type Catalog struct {
	keeper records.Keeper[Volume]
	quota  func(team string) auth.Quota

	mu   sync.RWMutex
	byID map[string]Volume
	// ready has those of byID by team and ID.
	ready map[string]map[string]Volume
}

// Open follows the records wherever they are kept.
func Open(keeper records.Keeper[Volume], quota func(team string) auth.Quota) (*Catalog, error) {
	c := &Catalog{keeper: keeper, quota: quota, byID: map[string]Volume{}, ready: map[string]map[string]Volume{}}
	return c, keeper.Follow(c.apply)
}

func (c *Catalog) apply(id string, now *Volume) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.ready[c.byID[id].Team], id)
	delete(c.byID, id)
	if now == nil {
		return
	}
	c.byID[id] = *now
	if c.ready[now.Team] == nil {
		c.ready[now.Team] = map[string]Volume{}
	}
	if now.State == Ready {
		c.ready[now.Team][id] = *now
	}
}

// NotFound is the error for a volume that does not exist, or that the caller must not know of.
func NotFound(reference string) error {
	return fmt.Errorf("volume %.140q was %w", reference, auth.ErrNotFound)
}

func (c *Catalog) record(id string) Volume {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byID[id]
}

// Get returns a volume that is ready.
func (c *Catalog) Get(id string) (Volume, error) {
	if v := c.record(id); v.State == Ready {
		return v, nil
	}
	return Volume{}, NotFound(id)
}

// List returns a team's volumes that are ready, oldest first.
func (c *Catalog) List(team string) []Volume {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.SortedFunc(maps.Values(c.ready[team]), byAge)
}

// All returns the records of all teams in any state, oldest first.
func (c *Catalog) All() []Volume {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.SortedFunc(maps.Values(c.byID), byAge)
}

func byAge(a, b Volume) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) }

// Named returns a team's volume by its name.
func (c *Catalog) Named(team, name string) (Volume, error) {
	for _, v := range c.List(team) {
		if v.Name == name {
			return v, nil
		}
	}
	return Volume{}, NotFound(name)
}

// SizeMiB returns the sum of the sizes of a team's volumes.
func (c *Catalog) SizeMiB(team string) (sum int) {
	for _, v := range c.List(team) {
		sum += v.SizeMiB
	}
	return sum
}

// Fit lowers a size to what a team's quota leaves, if that is anything.
func (c *Catalog) Fit(team string, sizeMiB int) int {
	if left := c.quota(team).VolumeMiB - c.SizeMiB(team); left > 0 {
		return min(left, sizeMiB)
	}
	return sizeMiB
}

var validName = regexp.MustCompile(`^[a-zA-Z0-9_-]{1,128}$`)

// check refuses a volume that does not fit beside its team's others.
func (c *Catalog) check(v Volume) error {
	if !validName.MatchString(v.Name) {
		return fmt.Errorf("%w name of a volume: use up to 128 letters, digits, hyphens and underscores", auth.ErrInvalid)
	}
	if v.SizeMiB < MinSizeMiB || v.SizeMiB > MaxSizeMiB {
		return fmt.Errorf("%w size of a volume: it must be from %d to %d MiB, not %d", auth.ErrInvalid, MinSizeMiB, MaxSizeMiB, v.SizeMiB)
	}
	if other, missing := c.Named(v.Team, v.Name); missing == nil && other.ID != v.ID {
		return fmt.Errorf("%w name of a volume: the team has one named %q already", auth.ErrInvalid, v.Name)
	}
	old, isNew := c.Get(v.ID)
	if isNew != nil && len(c.List(v.Team)) >= maxVolumes {
		return fmt.Errorf("%w: the team has %d volumes already; delete some", auth.ErrForbidden, maxVolumes)
	}
	quota, others := c.quota(v.Team).VolumeMiB, c.SizeMiB(v.Team)-old.SizeMiB
	if quota > 0 && v.SizeMiB > old.SizeMiB && others+v.SizeMiB > quota {
		return fmt.Errorf("%w: the team's quota for volumes is %d MiB, of which its other volumes have %d, and this one would have %d", auth.ErrForbidden, quota, others, v.SizeMiB)
	}
	return nil
}

// Begin records a volume whose files are about to be made.
func (c *Catalog) Begin(team, name, node string, sizeMiB int) (Volume, error) {
	v := Volume{ID: uuid.NewString(), Team: team, Name: name, State: Creating, SizeMiB: sizeMiB, Node: node, TokenKey: ids.Hex(32), CreatedAt: time.Now().UTC()}
	return v, c.keeper.Change(func() (string, *Volume, error) { return v.ID, &v, c.check(v) })
}

// change edits a record that is in a state.
func (c *Catalog) change(id string, from State, edit func(*Volume) error) (v Volume, err error) {
	err = c.keeper.Change(func() (string, *Volume, error) {
		if v = c.record(id); v.State != from {
			return "", nil, NotFound(id)
		}
		return id, &v, edit(&v)
	})
	return v, err
}

// Finish makes a volume ready, unless another has taken its name or its room meanwhile.
func (c *Catalog) Finish(id string) (Volume, error) {
	return c.change(id, Creating, func(v *Volume) error { v.State = Ready; return c.check(*v) })
}

// Resize changes the size on record.
func (c *Catalog) Resize(id string, sizeMiB int) (Volume, error) {
	return c.change(id, Ready, func(v *Volume) error { v.SizeMiB = sizeMiB; return c.check(*v) })
}

// MarkDeleted frees a volume's name and quota, and leaves its files for its node to delete.
func (c *Catalog) MarkDeleted(id string, from State) error {
	_, err := c.change(id, from, func(v *Volume) error { v.State = Deleting; return nil })
	return err
}

// Forget removes the record of a volume whose files are gone.
func (c *Catalog) Forget(id string) error {
	return c.keeper.Change(func() (string, *Volume, error) { return id, nil, nil })
}

// MergeFrom moves the volumes of a host that joins a cluster as node into the cluster. A name that is taken gets the suffix.
func (c *Catalog) MergeFrom(db *records.DB, node, suffix string) error {
	return records.Drain(Table(db), func(id string, own Volume) error {
		return c.keeper.Change(func() (string, *Volume, error) {
			moved := own
			moved.Node = node
			for other, err := c.Named(own.Team, moved.Name); err == nil && other.ID != id; other, err = c.Named(own.Team, moved.Name) {
				moved.Name += suffix
			}
			return id, &moved, nil
		})
	})
}
