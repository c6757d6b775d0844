package mcpgateway

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// entry is a server in the catalog. The texts in Env, Command, Volumes and User are patterns, which a filler expands.
type entry struct {
	Name, Type, Image, User string
	Secrets                 []struct{ Name, Env string }
	Env                     []struct{ Name, Value string }
	Command, Volumes        []string
	DisableNetwork          bool `yaml:"disableNetwork"`
	Config                  []schema
}

type schema struct {
	Name, Type string
	Properties map[string]schema
	Required   []string
}

// setting is one thing that a user can give an entry: a secret, or else a parameter.
type setting struct {
	// names are those that it goes by, of which the first is shown. The SDKs may call a secret by its variable,
	// and may leave the server's name out.
	names []string
	// secret is the variable that a secret goes in, and path what patterns call a parameter.
	secret, path   string
	list, required bool
}

func (s schema) settings(path string, required bool) (found []setting) {
	for _, key := range slices.Sorted(maps.Keys(s.Properties)) {
		child, childPath, needed := s.Properties[key], path+"."+key, required && slices.Contains(s.Required, key)
		if child.Type == "object" {
			found = append(found, child.settings(childPath, needed)...)
			continue
		}
		server, name, _ := strings.Cut(childPath, ".")
		names := []string{name, strings.TrimPrefix(fold(name), fold(server))}
		found = append(found, setting{names: names, path: childPath, list: child.Type == "array", required: needed})
	}
	return found
}

func (e entry) settings() (found []setting) {
	for _, config := range e.Config {
		found = append(found, config.settings(cmp.Or(config.Name, e.Name), true)...)
	}
	for _, secret := range e.Secrets {
		_, name, _ := strings.Cut(secret.Name, ".")
		names := []string{cmp.Or(name, secret.Name), secret.Env, strings.TrimPrefix(fold(secret.Env), fold(e.Name))}
		found = append(found, setting{names: names, secret: secret.Env})
	}
	return found
}

// findSetting prefers a setting's first name to another's second.
func findSetting(settings []setting, option string) (setting, error) {
	var known []string
	for rank := range 3 {
		for _, s := range settings {
			if rank < len(s.names) && fold(s.names[rank]) == fold(option) {
				return s, nil
			}
			if rank == 0 {
				known = append(known, s.names[0])
			}
		}
	}
	return setting{}, unknownOption(option, known)
}

// applyFirst uses the first entry that the options suit.
func applyFirst(entries []entry, given options) (spec, error) {
	var refusal error
	for _, e := range entries {
		s, err := e.apply(given)
		if err == nil {
			return s, nil
		}
		refusal = cmp.Or(refusal, err)
	}
	return spec{}, refusal
}

func (e entry) checkKind() error {
	if e.Image == "" || cmp.Or(e.Type, "server") != "server" {
		return fmt.Errorf("the catalog has no image that serves it, since its type is %.40q", e.Type)
	}
	return nil
}

func (e entry) apply(given options) (spec, error) {
	if err := e.checkKind(); err != nil {
		return spec{}, err
	}
	f := filler{values: map[string][]string{}, secrets: map[string]string{}, used: map[string]bool{}}
	settings, givenAs := e.settings(), map[string]string{}
	for _, option := range slices.Sorted(maps.Keys(given)) {
		s, err := findSetting(settings, option)
		if err != nil {
			return spec{}, err
		}
		if other, twice := givenAs[s.secret+s.path]; twice {
			return spec{}, fmt.Errorf("%.100q and %.100q are the same option", other, option)
		}
		givenAs[s.secret+s.path] = option
		value, err := s.parse(given[option])
		if err != nil {
			return spec{}, err
		}
		if s.secret != "" {
			f.secrets[s.secret] = value[0]
		} else {
			f.values[s.path] = value
		}
	}
	result, err := f.fill(e)
	for _, s := range settings {
		option, isGiven := givenAs[s.secret+s.path]
		if s.required && !isGiven {
			err = cmp.Or(err, fmt.Errorf("it needs the option %s", s.names[0]))
		} else if isGiven && s.path != "" && !f.used[s.path] {
			err = cmp.Or(err, fmt.Errorf("the catalog lists the option %.100q, but does not pass it to the server", option))
		}
	}
	return result, err
}

func (s setting) parse(raw json.RawMessage) (texts []string, err error) {
	if s.list {
		if json.Unmarshal(raw, &texts) != nil {
			return nil, fmt.Errorf("%s must be a list of strings", s.names[0])
		}
		return texts, nil
	}
	var value any
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.UseNumber()
	err = decoder.Decode(&value)
	switch value.(type) {
	case string, json.Number, bool:
		return []string{fmt.Sprint(value)}, err
	}
	return nil, errors.New(s.names[0] + " must be a string, a number or a boolean")
}
