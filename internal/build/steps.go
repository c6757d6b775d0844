package build

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

const maxEnvBytes = 512 << 10

// follow carries out one step of the recipe.
func (r *run) follow(ctx context.Context, title string, s Step) error {
	args, err := r.expandArgs(s)
	if err != nil {
		return err
	}
	do := r.prepare
	s.Args = args
	switch s.Type {
	case stepEnv:
		r.log.say("info", "%s", title)
		r.recipe.Force = r.recipe.Force || s.Force
		return r.setEnv(args)
	case stepUser:
		r.scope.User = args[0]
	case stepWorkdir:
		r.scope.Dir = r.resolve(args[0])
	case stepCopy:
		do = func(ctx context.Context, agent *guest.Client) error { return r.copy(ctx, agent, s) }
	case stepRun:
		do = func(ctx context.Context, agent *guest.Client) error {
			scope := r.scope
			scope.User = cmp.Or(s.arg(1), scope.User)
			return command{text: args[0], scope: scope, log: r.log, alone: true}.run(ctx, agent)
		}
	}
	s.Force = s.Force || r.recipe.Force
	return r.advance(ctx, title, s, do)
}

// expandArgs replaces variables where Docker does. A command is left to its shell, and a source to the client.
func (r *run) expandArgs(s Step) (args []string, err error) {
	env := map[string]string{"PATH": guest.DefaultPath, "HOME": r.scope.Home}
	for _, pair := range r.shape.Root.Env {
		name, value, _ := strings.Cut(pair, "=")
		env[name] = value
	}
	maps.Copy(env, r.scope.Env)
	var unset []string
	e := expander{env, func(name string) { unset = append(unset, name) }}
	for i, arg := range s.Args {
		if literal := s.Type == stepRun || s.Type == stepCopy && i == 0 || s.Type == stepEnv && i%2 == 0; !literal {
			if arg, err = e.expand(arg); err != nil {
				return nil, err
			}
		}
		args = append(args, arg)
	}
	if len(unset) > 0 {
		r.log.say("warn", "%.100s: nothing is put in place of $%.200s, which is not set", s, strings.Join(slices.Compact(unset), " and $"))
	}
	s.Args = args
	if s.problem() != "" {
		return nil, fmt.Errorf("with its variables expanded, %s", s.problem())
	}
	return args, nil
}

func (r *run) setEnv(pairs []string) error {
	env, size := map[string]string{}, 0
	maps.Copy(env, r.scope.Env)
	for i := 0; i < len(pairs); i += 2 {
		env[pairs[i]] = pairs[i+1]
	}
	for name, value := range env {
		size += len(name) + len(value)
	}
	r.scope.Env = env
	if size > maxEnvBytes {
		return fmt.Errorf("the variables have %d bytes, and the limit is %d", size, maxEnvBytes)
	}
	return nil
}

// withVariables returns an image's variables with those of a recipe in their place, or after them.
func withVariables(image []string, set map[string]string) []string {
	env := slices.DeleteFunc(slices.Clone(image), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		_, replaced := set[name]
		return replaced
	})
	for _, name := range slices.Sorted(maps.Keys(set)) {
		env = append(env, name+"="+set[name])
	}
	return env
}

func (r *run) resolve(name string) string {
	if name == "~" || strings.HasPrefix(name, "~/") {
		return path.Join(r.scope.Home, name[1:])
	} else if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(cmp.Or(r.scope.Dir, r.scope.Home), name)
}

// prepare makes the scope's user and folder.
func (r *run) prepare(ctx context.Context, agent *guest.Client) error {
	done, err := agent.Prepare(ctx, guest.Prepare{User: r.scope.User, Dir: r.scope.Dir})
	r.scope.Home = done.Home[:min(len(done.Home), 4096)]
	return err
}

func (r *run) copy(ctx context.Context, agent *guest.Client, s Step) error {
	archive, err := r.builder.Jobs.uploads.open(uploadName(r.job.TemplateID, s.FilesHash))
	if err != nil {
		return err
	}
	defer archive.Close()
	spec := guest.Copy{Source: s.arg(0), Target: r.resolve(s.arg(1)), Owner: cmp.Or(s.arg(2), r.scope.User)}
	spec.Mode, _ = s.mode() // the recipe has been checked
	if envd.NamesFolder(s.arg(1)) {
		spec.Target += "/"
	}
	return agent.Copy(ctx, spec, archive)
}
