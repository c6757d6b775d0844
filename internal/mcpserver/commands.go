package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
)

const (
	defaultRunSeconds, maxRunSeconds = 60, 3600
	// stopLimit is how long a guest has to report a timeout, and to kill a command.
	stopLimit = 15 * time.Second
)

var errNoAnswer = errors.New("the sandbox does not answer")

// commandTools run commands.
type commandTools struct{ *server }

func (t commandTools) register(box *toolbox) {
	add(box, tool{
		name: "run", title: "Run a command", effect: anything, rules: rules{"command": notEmpty, "timeout_seconds": between(1, maxRunSeconds, defaultRunSeconds)},
		description: "Run a bash script in a sandbox, without input, and wait for its end. Each call has a new shell, so cd and export do not carry over. " +
			"Long output loses its middle. To leave a server running, use: nohup COMMAND >/tmp/log 2>&1 &",
	}, t.run)
}

type runArguments struct {
	target
	Command        string            `json:"command" jsonschema:"a script for bash"`
	Cwd            string            `json:"cwd,omitempty" jsonschema:"by default the template's folder, or the user's home"`
	Env            map[string]string `json:"env,omitempty" jsonschema:"more variables"`
	User           string            `json:"user,omitempty" jsonschema:"such as root; by default the template's"`
	TimeoutSeconds int               `json:"timeout_seconds,omitempty" jsonschema:"after this, it is killed with all that it has started"`
}

func (in runArguments) timeout() time.Duration { return time.Duration(in.TimeoutSeconds) * time.Second }

type ran struct {
	ExitCode *int   `json:"exit_code,omitempty" jsonschema:"missing if the command was killed"`
	Stdout   string `json:"stdout"`
	Stderr   string `json:"stderr"`
	TimedOut bool   `json:"timed_out,omitempty"`
	Note     string `json:"note,omitempty"`
}

func (t commandTools) run(ctx context.Context, in runArguments) (out ran, err error) {
	stdout, stderr := &ends{size: t.MaxOutput}, &ends{size: t.MaxOutput}
	var end envd.End
	err = t.waker.inside(ctx, in.SandboxID, in.timeout(), func(s httpapi.Connection) (err error) {
		end, err = t.execute(ctx, s, in, stdout, stderr)
		if out.TimedOut = connect.IsWireError(err) && connect.CodeOf(err) == connect.CodeDeadlineExceeded; out.TimedOut || err == nil {
			return nil
		}
		return adviseOnRun(err)
	})
	var notes []string
	switch {
	case err != nil:
		return out, err
	case out.TimedOut:
		notes = append(notes, fmt.Sprintf("It was killed after %s. Raise timeout_seconds, or start it in the background with nohup.", in.timeout()))
	case end.Exited:
		out.ExitCode = &end.ExitCode
	}
	if end.Error != "" && (!end.Exited || end.Error != end.Status) { // a signal, or a lack of memory
		notes = append(notes, "It ended with "+clip(end.Error, maxMessage)+".")
	}
	// Each stream has half of the room, and what the other does not need.
	room := func(other *ends) int { return t.MaxOutput - int(min(other.total, int64(t.MaxOutput/2))) }
	out.Stdout, out.Stderr = stdout.text(room(stderr)), stderr.text(room(stdout))
	if stdout.total+stderr.total > int64(t.MaxOutput) {
		notes = append(notes, "The output was cut. To see it all, send it to a file, and use grep or read_file.")
	}
	out.Note = strings.Join(notes, " ")
	return out, nil
}

// execute kills the command if ctx ends, since a command outlives its stream.
func (t commandTools) execute(ctx context.Context, s httpapi.Connection, in runArguments, stdout, stderr *ends) (envd.End, error) {
	if err := ctx.Err(); err != nil {
		return envd.End{}, err
	}
	// The guest enforces the timeout, so that holds even if this process is killed.
	timed := t.api.Guest(s, http.Header{"Connect-Timeout-Ms": {strconv.FormatInt(in.timeout().Milliseconds(), 10)}})
	// The stream outlasts ctx, because a command that is just starting can be killed only once its PID has come.
	stream, abandon := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abandon(nil)
	giveUp := time.AfterFunc(in.timeout()+stopLimit, func() { abandon(errNoAnswer) })
	defer giveUp.Stop()
	started, finished := make(chan envd.Selector, 1), make(chan struct{})
	go func() {
		defer close(finished)
		select {
		case <-stream.Done():
			return
		case <-ctx.Done():
		}
		giveUp.Reset(stopLimit)
		select {
		case <-stream.Done():
		case process := <-started:
			t.kill(context.WithoutCancel(ctx), s, process)
			abandon(context.Canceled)
		}
	}()
	end, err := timed.Processes().RunSession(stream, envd.Session{
		StartRequest: envd.StartRequest{Process: envd.Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", in.Command}, Envs: in.Env, Cwd: in.Cwd}, Stdin: new(false)},
		User:         in.User, Stdout: stdout, Stderr: stderr,
		Started: func(process envd.Selector) {
			select {
			case started <- process:
			default: // only a guest that misbehaves reports a second start
			}
		},
	})
	if err != nil {
		err = cmp.Or(context.Cause(stream), err)
	}
	abandon(nil)
	<-finished
	return end, err
}

func (t commandTools) kill(ctx context.Context, s httpapi.Connection, process envd.Selector) {
	ctx, cancel := context.WithTimeout(ctx, stopLimit)
	defer cancel()
	err := t.api.Guest(s, nil).Processes().Call(ctx, envd.ProcessSendSignal, envd.ProcessRequest{Process: process, Signal: envd.Signal(syscall.SIGKILL)})
	if err != nil && connect.CodeOf(err) != connect.CodeNotFound {
		slog.Warn("cannot kill a cancelled command, so it runs until its timeout", "sandbox_id", s.SandboxID, "error", err)
	}
}

func adviseOnRun(err error) error {
	switch {
	case errors.Is(err, errNoAnswer):
		return advise(err, "It may be overloaded or stuck. Wait and call again, or call rollback or kill_sandbox.")
	case envd.IsCutOff(err):
		return advise(fmt.Errorf("the connection to the command broke: %w", err),
			"The sandbox may have been paused, rolled back or stopped. Call list_sandboxes for its state, and history to see how far the command got, before you repeat it.")
	}
	return advise(fmt.Errorf("the command did not start: %w", err), "Check cwd, user and env, and that the image has /bin/bash. Put a very long script in a file with write_file.")
}
