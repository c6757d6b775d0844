package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/term"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
	"agentenv/internal/pace"
	"agentenv/internal/sandbox"
)

const inputChunk = 256 << 10

// attend runs a program with this process's output, and with input if that is not nil. A failure of the program is an exitCode.
// The end of ctx interrupts the program, which decides for itself whether to end.
func (c *client) attend(ctx context.Context, start envd.StartRequest, user string, input io.Reader) error {
	session, abandon := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abandon(nil)
	agent := c.processes()
	start.Stdin = new(input != nil)
	stopWaiting := context.AfterFunc(ctx, func() { abandon(context.Cause(ctx)) })
	end, err := agent.RunSession(session, envd.Session{StartRequest: start, User: user, Stdout: os.Stdout, Stderr: os.Stderr, Started: func(p envd.Selector) {
		stopWaiting()
		context.AfterFunc(ctx, func() {
			_ = agent.Call(session, envd.ProcessSendSignal, envd.ProcessRequest{Process: p, Signal: envd.Signal(syscall.SIGINT)}) // it may have ended
		})
		if start.PTY != nil {
			go followSize(session, agent, p)
		}
		if input != nil {
			go func() {
				if err := feed(session, agent, p, input, start.PTY != nil); err != nil {
					abandon(err)
				}
			}()
		}
	}})
	if err != nil && ctx.Err() == nil && envd.IsCutOff(err) {
		err = cmp.Or(c.whyCutOff(ctx), err)
	} else if err != nil {
		err = cmp.Or(context.Cause(session), err)
	}
	if err != nil {
		return fmt.Errorf("run %s: %w", start.Process.Cmd, err)
	}
	return exitOf(start.Process.Cmd, end)
}

// whyCutOff returns what has happened to the sandbox that this is a client of, or nil if it seems well.
func (c *client) whyCutOff(ctx context.Context) error {
	id := c.header.Get(httpapi.SandboxHeader)
	// The server ends a VM's connections first, and records the new state a moment later.
	for range 15 {
		s, err := get[httpapi.Detail](ctx, c.outside, sandboxPath(id, ""))
		if err != nil {
			return err
		}
		if s.State == sandbox.Paused {
			return fmt.Errorf("sandbox %s was paused", id)
		}
		if !pace.Sleep(ctx, 200*time.Millisecond) {
			return nil
		}
	}
	return c.do(ctx, http.MethodGet, "/health", nil)
}

// exitOf follows the shells: a program ended by signal N gives 128+N.
func exitOf(program string, end envd.End) error {
	if end.Exited && end.ExitCode == 0 {
		return nil
	} else if end.Exited {
		return exitCode(end.ExitCode)
	}
	fmt.Fprintf(os.Stderr, "agentenv: %s ended by %s\r\n", program, plain(end.Error))
	for n := range syscall.Signal(32) {
		if strings.HasPrefix(end.Status, "signal: "+n.String()) {
			return exitCode(128 + n)
		}
	}
	return exitCode(1)
}

// feed sends input to a process. It fails only if some was lost on the way: a process need not read it all.
func feed(ctx context.Context, agent *envd.Client, p envd.Selector, input io.Reader, terminal bool) error {
	for buf := make([]byte, inputChunk); ; {
		n, readErr := input.Read(buf)
		var err error
		switch {
		case n > 0 && terminal:
			err = agent.Call(ctx, envd.ProcessSendInput, envd.ProcessRequest{Process: p, Input: envd.Input{PTY: buf[:n]}})
		case n > 0:
			err = agent.Call(ctx, envd.ProcessSendInput, envd.ProcessRequest{Process: p, Input: envd.Input{Stdin: buf[:n]}})
		case errors.Is(readErr, io.EOF) && !terminal:
			err = agent.Call(ctx, envd.ProcessCloseStdin, envd.ProcessRequest{Process: p})
		case readErr != nil && !terminal:
			return fmt.Errorf("read the input: %w", readErr)
		}
		if err != nil && !envd.IsInputClosed(err) {
			return fmt.Errorf("send the input: %w", err)
		}
		if err != nil || n == 0 && readErr != nil {
			return nil //nolint:nilerr // the process, or the terminal, has ended
		}
	}
}

func terminalSize() *envd.Terminal {
	cols, rows, _ := term.GetSize(int(os.Stdin.Fd()))
	t := new(envd.Terminal)
	t.Size.Cols, t.Size.Rows = uint16(cmp.Or(cols, 80)), uint16(cmp.Or(rows, 24))
	return t
}

func followSize(ctx context.Context, agent *envd.Client, p envd.Selector) {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	for {
		select {
		case <-resized:
			_ = agent.Call(ctx, envd.ProcessUpdate, envd.ProcessRequest{Process: p, PTY: terminalSize()}) // the session reports a broken link
		case <-ctx.Done():
			return
		}
	}
}
