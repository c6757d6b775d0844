package templates

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/internal/collector"
	"agentenv/internal/records"
	"agentenv/vmunit"
)

// Automatic is a template that a create has made for itself, of one image in one size and with one init. It can be made again, so it is only a cache.
type Automatic struct {
	// Source is the image's full reference or its ID, or else the snapshot whose disk it was started from.
	Source string `json:"source"`
	// Variant is a hash of the init and of what that was started with. It is empty without an init.
	Variant string `json:"variant,omitempty"`
	Team    string `json:"team"`
	Build
	UsedAt time.Time `json:"-"`

	hold *collector.Hold
}

// AutomaticID is the ID of a team's automatic template of an image in a size.
func AutomaticID(team, source string, size Size) string {
	text := fmt.Appendf(nil, "%s %s {%d %d %d}", team, source, size.VCPUs, size.MemoryMiB, size.DiskMiB)
	if size != size.Fixed() {
		text = fmt.Appendf(text, " up to %d %d", size.MaxVCPUs, size.MaxMemoryMiB)
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:10])
}

func (a Automatic) id() string { return AutomaticID(a.Team, a.Source+a.Variant, SizeOf(a.Shape)) }

// AutomaticTable is where automatic templates are recorded.
func AutomaticTable(db *records.DB) records.Table[Automatic] {
	return records.NewTable[Automatic](db, "automatic")
}

// Automatics has the automatic templates of this host. A cluster does not share them.
type Automatics struct {
	table records.Table[Automatic]
	holds *collector.Holds

	// writing is held through each change, so that mu need not be held across I/O.
	writing sync.Mutex
	mu      sync.Mutex
	byID    map[string]Automatic
}

// OpenAutomatics loads them.
func OpenAutomatics(db *records.DB, holds *collector.Holds) (*Automatics, error) {
	as := &Automatics{table: AutomaticTable(db), holds: holds, byID: map[string]Automatic{}}
	all, err := as.table.All()
	for id, a := range all {
		as.remember(id, a)
	}
	return as, err
}

func (as *Automatics) remember(id string, a Automatic) {
	a.UsedAt = a.CreatedAt
	a.hold = as.holds.Hold(a.Snapshot)
	as.mu.Lock()
	defer as.mu.Unlock()
	as.byID[id].hold.Close()
	as.byID[id] = a
}

// Put records one in place of any for the same team, image, size and variant.
func (as *Automatics) Put(a Automatic) error {
	as.writing.Lock()
	defer as.writing.Unlock()
	a.CreatedAt = time.Now().UTC()
	if err := as.table.Put(a.id(), a); err != nil {
		return err
	}
	as.remember(a.id(), a)
	return nil
}

// Use returns one, if it exists and was made for this VMM.
func (as *Automatics) Use(id string, vmm vmunit.Identity) (Held, bool) {
	as.mu.Lock()
	defer as.mu.Unlock()
	a, found := as.byID[id]
	if !found || !vmm.AcceptsTemplate(a.VMM) {
		return Held{}, false
	}
	a.UsedAt = time.Now()
	as.byID[id] = a
	return Held{a.Build, as.holds.Hold(a.Snapshot)}, true
}

// List returns them in no order.
func (as *Automatics) List() []Automatic {
	as.mu.Lock()
	defer as.mu.Unlock()
	return slices.Collect(maps.Values(as.byID))
}

// Drop deletes those that match.
func (as *Automatics) Drop(match func(Automatic) bool) error {
	as.writing.Lock()
	defer as.writing.Unlock()
	for _, a := range as.List() {
		if !match(a) {
			continue
		}
		if err := as.table.Delete(a.id()); err != nil {
			return err
		}
		as.mu.Lock()
		delete(as.byID, a.id())
		as.mu.Unlock()
		a.hold.Close()
	}
	return nil
}
