// Package mcpserver offers sandboxes to an agent as MCP tools. It is a client of the API, like the commands.
package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"syscall"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"agentenv/internal/ids"
)

// The range of Options.MaxOutput.
const minOutput, maxOutput = 4 << 10, 4 << 20

// Options are the choices of the user, which an agent cannot change.
type Options struct {
	Version string
	// Template is for a create that names none.
	Template string
	// All lets the agent reach every sandbox and snapshot that the key can.
	All bool
	// Keep is a name under which sandboxes and checkpoints outlast the server. Without one, they end with it.
	Keep string
	// Idle is how long an unused sandbox runs before it is paused.
	Idle time.Duration
	// MaxOutput bounds the bytes of output, files, patches or lists in one result.
	MaxOutput int
}

var validName = regexp.MustCompile(`^[A-Za-z0-9._-]{0,64}$`)

func (o Options) check() error {
	switch {
	case !validName.MatchString(o.Keep):
		return errors.New("--keep takes a name of up to 64 letters, digits, dots, hyphens and underscores")
	case o.Idle < time.Second:
		return errors.New("--idle must be at least 1s")
	case o.MaxOutput < minOutput || o.MaxOutput > maxOutput:
		return fmt.Errorf("--max-output must be from %d to %d", minOutput, maxOutput)
	}
	return nil
}

// server is what the tools share.
type server struct {
	Options
	api   api
	scope scope
	waker *waker
}

func (o Options) instructions() string {
	fate := "Your sandboxes and checkpoints are deleted when this connection ends, so read out what must last."
	if o.Keep != "" {
		fate = "Your sandboxes and checkpoints outlast this connection, so look at list_sandboxes first, and kill what is no longer needed."
	}
	return "Each sandbox is a Linux microVM. Checkpoints and forks have its files, memory and running processes, and are cheap. " +
		"Call checkpoint before a risky step, diff to see what changed, and rollback to undo it. Call fork to try several ways at once. " +
		"An idle sandbox is paused, and resumes by itself when you use it. " + fate
}

// Serve answers one client until it leaves or ctx ends, and then removes what it has made, unless that is to be kept.
func Serve(ctx context.Context, backend Backend, transport mcp.Transport, o Options) error {
	if err := o.check(); err != nil {
		return err
	}
	s := &server{Options: o, api: api{backend}}
	s.scope = scope{api: s.api, owner: cmp.Or(o.Keep, ids.New()), all: o.All}
	s.waker = &waker{scope: s.scope, idle: o.Idle}

	protocol := mcp.NewServer(&mcp.Implementation{Name: "agentenv", Version: o.Version}, &mcp.ServerOptions{
		Instructions: o.instructions(), Capabilities: &mcp.ServerCapabilities{Tools: &mcp.ToolCapabilities{}},
	})
	tools := newToolbox(ctx, protocol)
	sandboxTools{s}.register(tools)
	commandTools{s}.register(tools)
	fileTools{s}.register(tools)
	checkpointTools{s}.register(tools)
	changeTools{s}.register(tools)

	err := protocol.Run(ctx, transport)
	if ctx.Err() != nil || errors.Is(err, syscall.EPIPE) { // clients also leave by a signal, or without a word
		err = nil
	}
	if o.Keep == "" && tools.used.Load() {
		err = errors.Join(err, s.scope.removeOwn(context.WithoutCancel(ctx)))
	}
	return err
}
