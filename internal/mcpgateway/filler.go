package mcpgateway

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// placeholder is {{PARAMETER|FILTER...}}, $VARIABLE or ${VARIABLE}.
var placeholder = regexp.MustCompile(`\{\{.*?\}\}|\$\w+|\$\{\w+\}`)

// filler puts a user's values into the patterns of a catalog's entry. The values themselves are never expanded.
type filler struct {
	values  map[string][]string
	secrets map[string]string
	// used has the parameters that a pattern has asked for.
	used map[string]bool
	env  map[string]string
	// sawSecret is set when a pattern asks for a secret.
	sawSecret bool
	err       error
}

func (f *filler) fill(e entry) (spec, error) {
	f.env = maps.Clone(f.secrets)
	for _, variable := range e.Env {
		f.sawSecret = false
		if value := strings.Join(f.expand(variable.Value), ","); value != "" {
			f.env[variable.Name] = value
		}
		if f.sawSecret {
			f.secrets[variable.Name] = f.env[variable.Name]
		}
	}
	s := spec{Image: e.Image, Env: f.env, NoNetwork: e.DisableNetwork}
	f.sawSecret = false
	s.User = strings.Join(f.expand(e.User), "")
	for _, pattern := range e.Command {
		s.Args = append(s.Args, f.expand(pattern)...)
	}
	for _, pattern := range e.Volumes {
		// Without its source, a volume is one that the user has not asked for.
		s.Volumes = append(s.Volumes, slices.DeleteFunc(f.expand(pattern), func(v string) bool { return v == "" || v[0] == ':' })...)
	}
	if f.sawSecret {
		return s, errors.New("the catalog would put a secret in its arguments, which every process in the sandbox can read")
	}
	return s, f.err
}

// expand gives one text, unless the whole pattern stands for a list.
func (f *filler) expand(pattern string) []string {
	if pattern != "" && placeholder.FindString(pattern) == pattern {
		return f.lookUp(pattern)
	}
	return []string{placeholder.ReplaceAllStringFunc(pattern, func(found string) string { return strings.Join(f.lookUp(found), ",") })}
}

func (f *filler) lookUp(found string) []string {
	if found[0] == '$' {
		variable := strings.Trim(found, "${}")
		_, secret := f.secrets[variable]
		f.sawSecret = f.sawSecret || secret
		return []string{f.env[variable]}
	}
	parts := strings.Split(found[2:len(found)-2], "|")
	path := strings.TrimSpace(parts[0])
	f.used[path] = true
	value, given := f.values[path]
	if !given && len(parts) == 1 {
		return []string{""} // as an argument it must keep its place
	}
	for _, filter := range parts[1:] {
		value = f.filter(strings.TrimSpace(filter), slices.Clone(value))
	}
	return value
}

func (f *filler) filter(filter string, value []string) []string {
	switch name, argument, _ := strings.Cut(filter, ":"); name {
	case "into", "volume-target": // every value is a list here, and a path is the same in the container
	case "volume":
		for i, path := range value {
			value[i] = path + ":" + path
		}
	case "or":
		if strings.Join(value, "") != "" {
			break
		}
		if strings.HasPrefix(argument, "[") {
			return strings.FieldsFunc(strings.Trim(argument, "[]"), func(r rune) bool { return r == ',' })
		}
		return []string{argument}
	default:
		f.err = cmp.Or(f.err, fmt.Errorf("its entry in the catalog uses the filter %.40q, which is not supported", name))
	}
	return value
}
