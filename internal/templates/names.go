package templates

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/auth"
	"agentenv/internal/ids"
)

// Name is a reference, [team/]name[:tag], taken apart for a caller.
type Name struct {
	Team, Name string
	Tag        string // empty if the reference has none
	Caller     auth.Caller
}

// SplitName takes a reference apart without checking it.
func SplitName(who auth.Caller, reference string) Name {
	team, rest, qualified := strings.Cut(strings.ToLower(reference), "/")
	if !qualified {
		team, rest = who.Team, team
	}
	name, tag, _ := strings.Cut(rest, ":")
	return Name{team, name, tag, who}
}

func (n Name) key() string { return n.Team + "/" + n.Name }

// NewID is the ID that a template of this name gets when it is made. A build has to give it out in advance.
func (n Name) NewID() string { return Hash(n.key())[:20] }

// findLocked looks among the caller's templates by name and by ID, and then among the shared ones.
func (c *Catalog) findLocked(n Name) Template {
	if n.Caller.Owns(n.Team) || n.Team == auth.SharedTeam {
		for _, id := range []string{c.byName[n.key()], n.Name, c.byName[auth.SharedTeam+"/"+n.Name]} {
			if t, ok := c.byID[id]; ok && (n.Caller.Owns(t.Team) || t.Team == auth.SharedTeam) {
				return t
			}
		}
	}
	return Template{}
}

// Owned returns the template that a change under a name goes to, or the zero one. That is a shared
// template only if the name says so; otherwise a new template hides the shared one from its team.
func (c *Catalog) Owned(n Name) Template {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if t := c.findLocked(n); n.Caller.Owns(t.Team) && (t.Team != auth.SharedTeam || n.Team == auth.SharedTeam) {
		return t
	}
	return Template{}
}

// NameToChange takes apart the reference of a template that exists, and refuses one that is not the caller's to change.
func (c *Catalog) NameToChange(who auth.Caller, reference string) (Name, error) {
	n := SplitName(who, reference)
	if t, _ := c.Find(who, reference); t.Team == auth.SharedTeam {
		n.Team = t.Team
		if !who.Owns(t.Team) {
			return n, fmt.Errorf("changing the shared template %.200q is %w: that takes an admin key of the team %s", reference, auth.ErrForbidden, auth.DefaultTeam)
		}
	}
	return n, nil
}

// OrNew returns t, or if that is the zero Template a new one. Without a name it is known by its ID alone.
func (t Template) OrNew(n Name) Template {
	switch {
	case t.ID != "":
		return t
	case n.Name == "":
		return Template{ID: ids.New(), Team: n.Team, CreatedAt: time.Now().UTC()}
	}
	return Template{ID: n.NewID(), Team: n.Team, Name: n.Name, CreatedAt: time.Now().UTC()}
}

var (
	validName = regexp.MustCompile(`^[a-z0-9_-]{1,128}$`)
	validTag  = regexp.MustCompile(`^[a-z0-9._-]{1,128}$`)
)

// ParseName checks a reference that is to name a new build.
func ParseName(who auth.Caller, reference string) (Name, error) {
	n := SplitName(who, reference)
	switch {
	case !validName.MatchString(n.Name) || !validName.MatchString(n.Team):
		return n, fmt.Errorf("%w name %.200q: use up to 128 letters, digits, hyphens and underscores, then optionally :tag", ErrInvalid, reference)
	case !who.Owns(n.Team):
		return n, fmt.Errorf("%w name %.200q: it can start only with your own team, %s", ErrInvalid, reference, who.Team)
	case strings.Contains(reference, ":"):
		return n, checkTag(n.Tag)
	}
	return n, nil
}

// ParseName is like the function, and also refuses a team that does not exist, which only the local socket can name.
func (c *Catalog) ParseName(who auth.Caller, reference string) (Name, error) {
	n, err := ParseName(who, reference)
	if err == nil && n.Team != auth.SharedTeam {
		_, err = c.Teams.Get(n.Team)
	}
	return n, err
}

func checkTag(tag string) error {
	if !validTag.MatchString(tag) || uuid.Validate(tag) == nil {
		return fmt.Errorf("%w tag %.200q: use up to 128 letters, digits, dots, hyphens and underscores, but not a UUID", ErrInvalid, tag)
	}
	return nil
}

// Hash returns a hash of values that have a JSON form.
func Hash(values ...any) string {
	text, _ := json.Marshal(values)
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// AsRoot returns the name under which the server itself changes the template.
func (t Template) AsRoot() Name { return SplitName(auth.Root, t.Team+"/"+t.ID) }
