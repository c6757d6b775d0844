package build

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/templates"
)

// command is shell text to run in a build.
type command struct {
	text  string
	scope templates.Scope
	// log gets its output, unless it is nil. prelude runs first, and is left out of messages.
	log     *buildLog
	prelude string
	// alone kills whatever the command leaves running.
	alone   bool
	started func(envd.Selector)
}

// exitError is of a command that has run and failed.
type exitError string

func (e exitError) Error() string { return string(e) }

// run gives its errors in the words of E2B, which clients may look for.
func (c command) run(ctx context.Context, agent *guest.Client) error {
	stdout, stderr := &lines{log: c.log}, &lines{log: c.log}
	end, err := agent.Processes().RunSession(ctx, envd.Session{
		StartRequest: envd.StartRequest{
			Process: envd.Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", c.prelude + c.text}, Envs: c.scope.Env, Cwd: c.scope.Dir},
			Stdin:   new(false), Alone: c.alone,
		},
		User: c.scope.User, Stdout: stdout, Stderr: stderr, Started: c.started,
	})
	stdout.flush()
	stderr.flush()
	if err != nil {
		return fmt.Errorf("failed to run command '%.500s': command failed: %.1000s", c.text, err.Error())
	} else if end.ExitCode != 0 {
		return exitError(strings.TrimSpace(fmt.Sprintf("failed to run command '%.500s': %.200s\n%s", c.text, end.Error, cmp.Or(stderr.end(), stdout.end()))))
	}
	return nil
}
