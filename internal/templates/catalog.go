package templates

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/auth"
	"agentenv/internal/collector"
	"agentenv/internal/engine"
	"agentenv/internal/mcpgateway"
	"agentenv/internal/pace"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// Config is what a Catalog works with.
type Config struct {
	// Keeper stores the templates, in the host's records or in its cluster's.
	Keeper records.Keeper[Template]
	Holds  *collector.Holds
	Teams  *auth.Teams
	// SetUp reports whether the host has a guest kernel. It only decides the words of an error.
	SetUp func() bool
}

// Catalog has the templates of this host, or of its cluster, and holds their snapshots.
type Catalog struct {
	Config
	changes pace.Signal

	mu         sync.RWMutex
	byID       map[string]Template
	byName     map[string]string          // IDs by TEAM/NAME
	byTeam     map[string]map[string]bool // IDs
	snapshots  map[string]*collector.Hold // by ID
	footprints map[string]int             // by team
}

// Table is where templates are recorded.
func Table(db *records.DB) records.Table[Template] {
	return records.NewTable[Template](db, "templates")
}

// Open loads the templates.
func Open(config Config) (*Catalog, error) {
	c := &Catalog{
		Config: config, changes: pace.NewSignal(), byID: map[string]Template{}, byName: map[string]string{},
		byTeam: map[string]map[string]bool{}, snapshots: map[string]*collector.Hold{}, footprints: map[string]int{},
	}
	return c, c.Keeper.Follow(c.replace)
}

// replace puts a template in memory in place of any with its ID. Nil removes it.
func (c *Catalog) replace(id string, t *Template) {
	defer c.changes.Notify()
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.byID[id]
	defer c.snapshots[id].Close()
	delete(c.snapshots, id)
	delete(c.byID, id)
	delete(c.byName, old.Team+"/"+old.Name)
	delete(c.byTeam[old.Team], id)
	c.footprints[old.Team] -= old.footprint()
	if t == nil {
		return
	}
	c.snapshots[id] = c.Holds.Hold(t.Snapshots()...)
	c.byID[id] = *t
	if t.Name != "" {
		c.byName[t.Team+"/"+t.Name] = id
	}
	if c.byTeam[t.Team] == nil {
		c.byTeam[t.Team] = map[string]bool{}
	}
	c.byTeam[t.Team][id] = true
	c.footprints[t.Team] += t.footprint()
}

// Changes receives after a template has changed.
func (c *Catalog) Changes() <-chan struct{} { return c.changes }

// NotFound is the error for a reference that names no template or build.
func NotFound(reference string) error {
	return fmt.Errorf("template %.200q was %w: it does not exist", reference, sandbox.ErrNotFound)
}

// Find returns the template that a reference names, whatever its tag.
func (c *Catalog) Find(who auth.Caller, reference string) (Template, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	t := c.findLocked(SplitName(who, reference))
	if t.ID == "" {
		return t, NotFound(reference)
	}
	return t, nil
}

// List returns the templates that a caller can use, in no order.
func (c *Catalog) List(who auth.Caller) (list []Template) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if who.Local {
		return slices.Collect(maps.Values(c.byID))
	}
	for _, team := range slices.Compact([]string{who.Team, auth.SharedTeam}) {
		for id := range c.byTeam[team] {
			list = append(list, c.byID[id])
		}
	}
	return list
}

// Count returns how many templates there are.
func (c *Catalog) Count() int {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.byID)
}

// EachSnapshot visits the snapshots of all templates.
func (c *Catalog) EachSnapshot(visit func(snapshot string)) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, t := range c.byID {
		for _, b := range t.Builds {
			visit(b.Snapshot)
		}
	}
}

// Held is a build whose snapshot stays until Hold is closed.
type Held struct {
	Build
	Hold *collector.Hold
}

// Resolve returns the template and the build that a reference names.
func (c *Catalog) Resolve(who auth.Caller, reference string) (Template, Held, error) {
	name := SplitName(who, reference)
	c.mu.RLock()
	defer c.mu.RUnlock()
	t := c.findLocked(name)
	build, found := t.Find(cmp.Or(name.Tag, DefaultTag))
	if !found {
		return t, Held{}, c.explainMissing(t, name, reference)
	}
	return t, Held{build, c.Holds.Hold(build.Snapshot)}, nil
}

// SetupFlag returns the flag with which agentenv setup makes a template, or "" if no flag does.
func SetupFlag(name string) string {
	return map[string]string{Interpreter: "code-interpreter", Docker: "docker", mcpgateway.Name: "mcp", Desktop: "desktop"}[name]
}

func (c *Catalog) explainMissing(t Template, name Name, reference string) error {
	switch {
	case t.ID != "" && (name.Name != Interpreter || name.Tag != ""):
		return fmt.Errorf("template %.200q was %w: that tag does not exist", reference, sandbox.ErrNotFound)
	case !c.SetUp():
		return engine.ErrNotSetUp
	case SetupFlag(name.Name) != "":
		return fmt.Errorf("template %q was %w: it does not exist yet; run agentenv setup --%s on the host", name.Name, sandbox.ErrNotFound, SetupFlag(name.Name))
	case name.Name == Base:
		return fmt.Errorf("%w: it has no template %q; run agentenv setup on the host", engine.ErrUnavailable, Base)
	}
	return fmt.Errorf("%w; build it, make it with agentenv pull, or name an image with its registry, as in docker.io/library/python:3.13", NotFound(reference))
}

// Change stores what edit makes of a template, or deletes the template if that has no builds.
// edit gets the zero Template if there is none, and may run again if another node changes it meanwhile.
func (c *Catalog) Change(name Name, edit func(Template) (Template, error)) (t Template, err error) {
	err = c.Keeper.Change(func() (_ string, _ *Template, err error) {
		old := c.Owned(name)
		t, err = edit(old)
		if err != nil || len(t.Builds) == 0 {
			return old.ID, nil, err
		}
		return t.ID, &t, c.checkGrowth(old, t)
	})
	return t, err
}

// Add records a build under a name, which takes its tag from any other build.
func (c *Catalog) Add(name Name, build Build) (Template, error) {
	return c.Change(name, func(t Template) (Template, error) {
		build.ID = uuid.NewString()
		build.Tags = []string{cmp.Or(name.Tag, DefaultTag)}
		build.CreatedAt = time.Now().UTC()
		return t.OrNew(name).With(build)
	})
}

// Merge adds a template that a host had before it joined the cluster. If the cluster has one
// of that name, the host's builds are added to it, with suffix after the tags that are taken.
func (c *Catalog) Merge(own Template, suffix string) error {
	_, err := c.Change(own.AsRoot(), func(t Template) (_ Template, err error) {
		if t.ID == "" {
			return own, nil
		}
		for _, build := range own.Builds {
			if _, merged := t.Find(build.ID); merged {
				continue
			}
			build.Tags = slices.Clone(build.Tags)
			for i, tag := range build.Tags {
				if _, taken := t.Find(tag); taken {
					build.Tags[i] = tag + suffix
				}
			}
			if t, err = t.With(build); err != nil {
				return t, err
			}
		}
		return t, nil
	})
	return err
}
