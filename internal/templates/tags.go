package templates

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

// maxGivenTags bounds one request. A build that waits keeps its own.
const maxGivenTags = 256

// parseTags takes tags of a template, each alone or after its name.
func parseTags(name Name, given []string) (tags []string, err error) {
	if len(given) > maxGivenTags {
		return nil, fmt.Errorf("%w tags: there are %d, and one request can have %d", ErrInvalid, len(given), maxGivenTags)
	}
	for _, text := range given {
		tag := strings.ToLower(text)
		if strings.Contains(text, ":") {
			n, err := ParseName(name.who, text)
			if err != nil {
				return nil, err
			}
			if tag = n.Tag; n.Name != name.Name {
				return nil, fmt.Errorf("%w tag %.200q: it names another template than %q", ErrInvalid, text, name.Name)
			}
		}
		if err := checkTag(tag); err != nil {
			return nil, err
		}
		tags = append(tags, tag)
	}
	return tags, nil
}

func notFound(reference string) error {
	return fmt.Errorf("template %.200q was %w: it does not exist", reference, sandbox.ErrNotFound)
}

// Tag gives the build that target names more tags, which it takes from the template's other builds. It returns them as stored.
func (c *Catalog) Tag(who auth.Caller, target string, given []string) (build Build, tags []string, err error) {
	name, refused := c.existing(who, target)
	if tags, err = parseTags(name, given); refused != nil || err != nil {
		return build, nil, cmp.Or(refused, err)
	}
	_, err = c.change(name, func(t Template) (Template, error) {
		var found bool
		if build, found = t.find(cmp.Or(name.Tag, DefaultTag)); !found {
			return t, notFound(target)
		}
		build.Tags = slices.Concat(build.Tags, tags)
		return t.with(build)
	})
	return build, tags, err
}

// Untag removes tags. One that the template lacks is passed over.
func (c *Catalog) Untag(who auth.Caller, reference string, given []string) error {
	name, refused := c.existing(who, reference)
	tags, err := parseTags(name, given)
	if err := cmp.Or(refused, err); err != nil {
		return err
	}
	if slices.Contains(tags, DefaultTag) {
		return fmt.Errorf("%w tag: %q cannot be removed", ErrInvalid, DefaultTag)
	}
	_, err = c.change(name, func(t Template) (Template, error) {
		if t.ID == "" {
			return t, notFound(reference)
		}
		if t = t.without(tags); len(t.Builds) == 0 {
			return t, fmt.Errorf("%w tag: it is all that keeps the template; delete that instead", ErrInvalid)
		}
		return t, nil
	})
	return err
}
