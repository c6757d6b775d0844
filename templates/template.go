// Package templates names snapshots, and makes them from images.
package templates

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"agentenv/sandbox"
)

const (
	// Base is the template that the SDKs ask for when given none.
	Base = "base"
	// Team is the one team that everything belongs to. References may start with it.
	Team = "default"
	// DefaultTag is the tag meant by a reference without one.
	DefaultTag = "default"
)

// The failures that callers tell apart, besides those of package sandbox.
var (
	ErrInvalid = errors.New("invalid")
	ErrInUse   = errors.New("in use")
)

// Template is a named snapshot, in one or more builds. Values share their slices, which must not be changed.
type Template struct {
	ID   string `json:"id"`
	Name string `json:"name,omitempty"`
	// Builds has the newest last. Each has a tag: a build goes when another takes its last one.
	Builds    []Build   `json:"builds"`
	CreatedAt time.Time `json:"createdAt"`
}

// Build is one version of a template.
type Build struct {
	ID       string   `json:"id"` // a UUID
	Tags     []string `json:"tags"`
	Snapshot string   `json:"snapshot"`
	sandbox.Shape
	// Image is set for a build that is only an image, and so can be made again for another VMM.
	Image string `json:"image,omitempty"`
	// VMM is what such a build was made for.
	VMM string `json:"vmm,omitempty"`
	// SandboxID and Env are set for a snapshot of a sandbox.
	SandboxID string            `json:"sandboxID,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	CreatedAt time.Time         `json:"createdAt"`
}

// Reference returns the full name of a tag of the template, which every call accepts.
func (t Template) Reference(tag string) string {
	if t.Name == "" {
		return t.ID + ":" + tag
	}
	return Team + "/" + t.Name + ":" + tag
}

// Default returns the build with the default tag, or else the newest.
func (t Template) Default() Build {
	if b, ok := t.find(DefaultTag); ok {
		return b
	}
	return t.Builds[len(t.Builds)-1]
}

func (t Template) find(tagOrID string) (Build, bool) {
	for _, b := range t.Builds {
		if b.ID == tagOrID || slices.Contains(b.Tags, tagOrID) {
			return b, true
		}
	}
	return Build{}, false
}

// with returns the template with a new build, which takes its tags from the others.
func (t Template) with(build Build) Template {
	var builds []Build
	for _, b := range t.Builds {
		b.Tags = slices.DeleteFunc(slices.Clone(b.Tags), func(tag string) bool { return slices.Contains(build.Tags, tag) })
		if len(b.Tags) > 0 {
			builds = append(builds, b)
		}
	}
	builds = append(builds, build)
	t.Builds = builds
	return t
}

// Name is a reference, [team/]name[:tag], taken apart.
type Name struct {
	Name string
	Tag  string // empty if the reference has none
}

// SplitName takes a reference apart without judging it.
func SplitName(reference string) Name {
	name, tag, _ := strings.Cut(strings.TrimPrefix(strings.ToLower(reference), Team+"/"), ":")
	return Name{name, tag}
}

var (
	validName = regexp.MustCompile(`^[a-z0-9_-]{1,128}$`)
	validTag  = regexp.MustCompile(`^[a-z0-9._-]{1,128}$`)
)

// ParseName checks a reference that is to name a new build.
func ParseName(reference string) (Name, error) {
	n := SplitName(reference)
	if !validName.MatchString(n.Name) {
		return n, fmt.Errorf("%w name %.200q: use up to 128 letters, digits, hyphens and underscores, then optionally :tag", ErrInvalid, reference)
	}
	if strings.Contains(reference, ":") && (!validTag.MatchString(n.Tag) || uuid.Validate(n.Tag) == nil) {
		return n, fmt.Errorf("%w tag %.200q: use up to 128 letters, digits, dots, hyphens and underscores, but not a UUID", ErrInvalid, n.Tag)
	}
	return n, nil
}
