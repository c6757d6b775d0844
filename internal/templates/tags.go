package templates

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"agentenv/internal/auth"
)

// maxGivenTags bounds one request, whose tags a waiting build keeps in memory.
const maxGivenTags = 256

// ParseTags takes tags of a template, each alone or after its name.
func ParseTags(name Name, given []string) (tags []string, err error) {
	if len(given) > maxGivenTags {
		return nil, fmt.Errorf("%w tags: there are %d, and one request can have %d", ErrInvalid, len(given), maxGivenTags)
	}
	for _, text := range given {
		tag := strings.ToLower(text)
		if strings.Contains(text, ":") {
			n, err := ParseName(name.Caller, text)
			if err != nil {
				return nil, err
			}
			tag = n.Tag
			if n.Name != name.Name {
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

// Tag gives the build that target names more tags, which it takes from the template's other builds. It returns them as stored.
func (c *Catalog) Tag(who auth.Caller, target string, given []string) (build Build, tags []string, err error) {
	name, refused := c.NameToChange(who, target)
	tags, err = ParseTags(name, given)
	if refused != nil || err != nil {
		return build, nil, cmp.Or(refused, err)
	}
	_, err = c.Change(name, func(t Template) (Template, error) {
		var found bool
		if build, found = t.Find(cmp.Or(name.Tag, DefaultTag)); !found {
			return t, NotFound(target)
		}
		build.Tags = slices.Concat(build.Tags, tags)
		return t.With(build)
	})
	return build, tags, err
}

// Untag removes tags. One that the template lacks is passed over.
func (c *Catalog) Untag(who auth.Caller, reference string, given []string) error {
	name, refused := c.NameToChange(who, reference)
	tags, err := ParseTags(name, given)
	if err := cmp.Or(refused, err); err != nil {
		return err
	}
	if slices.Contains(tags, DefaultTag) {
		return fmt.Errorf("%w tag: %q cannot be removed", ErrInvalid, DefaultTag)
	}
	_, err = c.Change(name, func(t Template) (Template, error) {
		if t.ID == "" {
			return t, NotFound(reference)
		}
		if t = t.without(tags); len(t.Builds) == 0 {
			return t, fmt.Errorf("%w tag: it is all that keeps the template; delete that instead", ErrInvalid)
		}
		return t, nil
	})
	return err
}
