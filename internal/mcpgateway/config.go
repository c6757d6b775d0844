package mcpgateway

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

const (
	maxServers   = 64
	githubPrefix = "github/"
	// explicitForms ends the refusal of a server that has to be given in another way.
	explicitForms = `give it as {"image": "IMAGE", "args": [...], "envs": {...}} or as {"command": "PROGRAM", "args": [...], "envs": {...}}`
)

var (
	serverName   = regexp.MustCompile(`^[A-Za-z][\w.-]{0,63}$`)
	githubName   = regexp.MustCompile(`^github/[A-Za-z0-9][\w-]{0,38}/[\w.-]{1,100}$`)
	variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	punctuation  = regexp.MustCompile(`[^A-Za-z0-9]+`)
)

// spec says how to run a server: in a container if it has an Image, and otherwise as a command.
type spec struct {
	Name string `json:"name"`
	// Args is the whole command, or what follows the image.
	Args []string          `json:"args,omitempty"`
	Env  map[string]string `json:"env,omitempty"`

	Repository string `json:"repository,omitempty"`
	Install    string `json:"install,omitempty"`

	Image     string   `json:"image,omitempty"`
	Volumes   []string `json:"volumes,omitempty"`
	User      string   `json:"user,omitempty"`
	NoNetwork bool     `json:"noNetwork,omitempty"`
}

// label is the name in a form that suits a folder, a container, a tool's name and a URI's scheme.
func (s spec) label() string { return strings.ToLower(punctuation.ReplaceAllString(s.Name, "-")) }

// options are what the user has given for one server. No error quotes their values, which may be credentials.
type options map[string]json.RawMessage

// parseConfig returns the servers in the order of their names. It calls lookUp only for those that need the catalog.
func parseConfig(text string, lookUp func(name string) ([]entry, error)) ([]spec, error) {
	var config map[string]json.RawMessage
	if err := json.Unmarshal([]byte(text), &config); err != nil || config == nil {
		return nil, errors.New("the config must be a JSON object, with a key for each server")
	}
	if len(config) > maxServers {
		return nil, fmt.Errorf("the config has %d servers, and the limit is %d", len(config), maxServers)
	}
	var specs []spec
	labels := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(config)) {
		s, err := parseServer(key, config[key], lookUp)
		if err == nil {
			s.Name, err = key, s.check()
		}
		if err != nil {
			return nil, fmt.Errorf("server %.200q: %w", key, err)
		}
		if other, taken := labels[s.label()]; taken {
			return nil, fmt.Errorf("the names %q and %q differ only in case or punctuation", other, key)
		}
		labels[s.label()] = key
		specs = append(specs, s)
	}
	return specs, nil
}

func parseServer(key string, raw json.RawMessage, lookUp func(string) ([]entry, error)) (s spec, err error) {
	var given options
	if json.Unmarshal(raw, &given) != nil {
		return s, errors.New("its options must be a JSON object")
	}
	maps.DeleteFunc(given, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	switch {
	case strings.HasPrefix(key, githubPrefix):
		return parseRepository(key, given)
	case !serverName.MatchString(key):
		return s, errors.New("a name is github/OWNER/REPO, or up to 64 letters, digits, dots, dashes and underscores that begin with a letter")
	case given["command"] != nil && given["image"] != nil:
		return s, errors.New("it cannot have both a command and an image; a container's arguments go in args")
	case given["command"] != nil:
		var program string
		err = given.decode(map[string]any{"command": &program, "args": &s.Args, "envs": &s.Env, "installCmd": &s.Install})
		if err == nil && program == "" {
			err = errors.New("command is empty")
		}
		s.Args = slices.Insert(s.Args, 0, program)
		return s, err
	case given["image"] != nil:
		err = given.decode(map[string]any{"image": &s.Image, "args": &s.Args, "envs": &s.Env, "volumes": &s.Volumes})
		if err == nil && s.Image == "" {
			err = errors.New("image is empty")
		}
		return s, err
	}
	entries, err := lookUp(key)
	if err == nil {
		s, err = applyFirst(entries, given)
	}
	if err != nil {
		return s, fmt.Errorf("%w. To do without the catalog, %s", err, explicitForms)
	}
	return s, nil
}

func repositoryOf(key string) (string, error) {
	if !githubName.MatchString(key) || strings.HasSuffix(key, "/.") || strings.HasSuffix(key, "/..") {
		return "", errors.New("a repository's name must be github/OWNER/REPO")
	}
	return "https://github.com/" + strings.TrimPrefix(key, githubPrefix), nil
}

func parseRepository(key string, given options) (s spec, err error) {
	if s.Repository, err = repositoryOf(key); err != nil {
		return s, err
	}
	var run string
	if err := given.decode(map[string]any{"runCmd": &run, "installCmd": &s.Install, "envs": &s.Env}); err != nil {
		return s, err
	}
	if strings.TrimSpace(run) == "" {
		return s, errors.New("it needs runCmd, a command that serves MCP on its standard input and output")
	}
	s.Args = []string{"bash", "-c", run}
	return s, nil
}

// decode fills the fields, and refuses an option that has none.
func (o options) decode(fields map[string]any) error {
	for _, key := range slices.Sorted(maps.Keys(o)) {
		field, known := fields[key]
		if !known {
			return unknownOption(key, slices.Sorted(maps.Keys(fields)))
		}
		if json.Unmarshal(o[key], field) == nil {
			continue
		}
		switch field.(type) {
		case *[]string:
			return fmt.Errorf("%s must be a list of strings", key)
		case *map[string]string:
			return fmt.Errorf("%s must be an object whose values are strings", key)
		}
		return fmt.Errorf("%s must be a string", key)
	}
	return nil
}

func unknownOption(key string, known []string) error {
	if len(known) == 0 {
		return fmt.Errorf("it takes no options, and so not %.100q", key)
	}
	return fmt.Errorf("it has no option %.100q, only %s", key, strings.Join(known, ", "))
}

func (s spec) check() error {
	for variable := range s.Env {
		if !variableName.MatchString(variable) {
			variable, _, _ = strings.Cut(variable, "=")
			return fmt.Errorf("the variable %.100q must be named with letters, digits and underscores only", variable)
		}
	}
	texts := slices.Concat(s.Args, s.Volumes, slices.Collect(maps.Values(s.Env)), []string{s.Install, s.User})
	if strings.Contains(strings.Join(texts, ""), "\x00") {
		return errors.New("an option has a NUL character, which no process can be given")
	}
	for _, volume := range s.Volumes {
		if source, target, _ := strings.Cut(volume, ":"); source == "" || !strings.HasPrefix(target, "/") {
			return fmt.Errorf("the volume %.200q must be SOURCE:/TARGET", volume)
		}
	}
	if s.Image == "" {
		return nil
	}
	if _, err := name.ParseReference(s.Image); err != nil || strings.HasPrefix(s.Image, "-") {
		return fmt.Errorf("%.200q is not the name of an image", s.Image)
	}
	return nil
}
