// Package templates gives snapshots names and tags.
package templates

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"agentenv/internal/engine"
)

const (
	// Base is the template that the SDKs ask for when given none.
	Base = "base"
	// Interpreter is the one that the code interpreter's SDKs ask for.
	Interpreter = "code-interpreter-v1"
	// Docker has Docker's daemon running under systemd.
	Docker = "docker"
	// Desktop is the one that the desktop SDKs ask for.
	Desktop = "desktop"
	// DefaultTag is the tag meant by a reference without one.
	DefaultTag = "default"

	maxTags = 10000
)

// The failures that callers tell apart, besides those of package sandbox.
var (
	ErrInvalid = errors.New("invalid")
	ErrInUse   = errors.New("in use")
)

// Template is a named snapshot, in one or more builds. Values share their slices, which must not be changed.
type Template struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Name string `json:"name,omitempty"`
	// Builds has the newest last. A build goes when it loses its last tag, but for the newest few that a recipe made.
	Builds    []Build   `json:"builds"`
	CreatedAt time.Time `json:"createdAt"`
}

// Build is one version of a template.
type Build struct {
	ID       string   `json:"id"` // a UUID
	Tags     []string `json:"tags"`
	Snapshot string   `json:"snapshot"`
	engine.Shape
	// Image is set for a build that is only an image.
	Image string `json:"image,omitempty"`
	// Built is set for one that a recipe made. That of a Dockerfile has both.
	Built *Built `json:"built,omitempty"`
	// VMM is what either kind was made for. Both can be made again for another.
	VMM string `json:"vmm,omitempty"`
	// SandboxID and Env are set for a snapshot of a sandbox.
	SandboxID string            `json:"sandboxID,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	// Metadata is a snapshot's own. Sandboxes that are made of it do not get it.
	Metadata  map[string]string `json:"metadata,omitempty"`
	CreatedAt time.Time         `json:"createdAt"`
}

// Built is what is kept of a recipe.
type Built struct {
	// Key is the same for builds that would come out the same.
	Key string `json:"key"`
	// OtherIDs are those of the requests that were merged into this build.
	OtherIDs []string `json:"otherIDs,omitempty"`
	// Env and Start pass to the builds that start from this one.
	Env   map[string]string `json:"env,omitempty"`
	Start *Start            `json:"start,omitempty"`
}

// Start is what runs before a build's snapshot is taken.
type Start struct {
	Command string `json:"command,omitempty"`
	Ready   string `json:"ready,omitempty"`
	Scope   Scope  `json:"scope"`
}

// Scope is what a build's commands run with.
type Scope struct {
	User string `json:"user"`
	Home string `json:"home"`
	// Dir is empty for the home.
	Dir string            `json:"dir,omitempty"`
	Env map[string]string `json:"env,omitempty"`
}

// Label is a tag of the build, or else its ID.
func (b Build) Label() string {
	if len(b.Tags) == 0 {
		return b.ID
	}
	return b.Tags[0]
}

// Reference returns the full name of a tag of the template, which every call accepts.
func (t Template) Reference(tag string) string {
	if t.Name == "" {
		return t.ID + ":" + tag
	}
	return t.Team + "/" + t.Name + ":" + tag
}

// Default returns the build with the default tag, or else the newest.
func (t Template) Default() Build {
	if b, ok := t.Find(DefaultTag); ok {
		return b
	}
	return t.Builds[len(t.Builds)-1]
}

// Find returns the build with a tag or an ID.
func (t Template) Find(tagOrID string) (Build, bool) {
	for _, b := range t.Builds {
		if b.ID == tagOrID || slices.Contains(b.Tags, tagOrID) || b.Built != nil && slices.Contains(b.Built.OtherIDs, tagOrID) {
			return b, true
		}
	}
	return Build{}, false
}

// maxUntagged is how many builds of recipes stay reachable by ID alone.
const maxUntagged = 4

// without returns the template less some tags.
func (t Template) without(tags []string) Template {
	var builds []Build
	untagged := 0
	for _, b := range slices.Backward(t.Builds) {
		b.Tags = slices.DeleteFunc(slices.Clone(b.Tags), func(tag string) bool { return slices.Contains(tags, tag) })
		if len(b.Tags) == 0 {
			untagged++
			if b.Built == nil || untagged > maxUntagged {
				continue
			}
		}
		builds = append(builds, b)
	}
	slices.Reverse(builds)
	t.Builds = builds
	return t
}

// With returns the template with a build, in place of any with its ID. The other builds lose the tags that it has.
func (t Template) With(build Build) (Template, error) {
	build.Tags = slices.Compact(slices.Sorted(slices.Values(build.Tags)))
	t.Builds = slices.Clone(t.Builds)
	at := slices.IndexFunc(t.Builds, func(b Build) bool { return b.ID == build.ID })
	if at < 0 {
		at, t.Builds = len(t.Builds), append(t.Builds, build)
	}
	// Meanwhile it has the empty tag, which no user can give, so that without does not drop it as untagged.
	t.Builds[at].Tags = []string{""}
	t = t.without(build.Tags)
	t.Builds[slices.IndexFunc(t.Builds, func(b Build) bool { return b.ID == build.ID })] = build
	tags := 0
	for _, b := range t.Builds {
		tags += len(b.Tags)
	}
	if tags > maxTags {
		return t, fmt.Errorf("%w tag: a template can have %d; remove some", ErrInvalid, maxTags)
	}
	return t, nil
}

// Snapshots lists those of the builds.
func (t Template) Snapshots() (list []string) {
	for _, b := range t.Builds {
		list = append(list, b.Snapshot)
	}
	return list
}
