package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/guest/envd"
)

const (
	outputChunk = 32 << 10
	// drainAfterSignal is how long output may still arrive from a killed command whose children keep its pipes.
	drainAfterSignal = 100 * time.Millisecond
)

// process is a command that the agent started.
type process struct {
	info   envd.ProcessInfo
	cgroup string
	alone  bool
	// Exactly one of these is set, or neither for a command without input.
	stdin, terminal *os.File

	reaped   chan struct{} // closed once status is set
	status   syscall.WaitStatus
	killed   atomic.Bool // by the agent, so not for lack of memory
	oomKills int         // the count at the start
	pumps    sync.WaitGroup
	ended    chan struct{} // closed once end is set, after the last output
	end      envd.End

	inputMu sync.Mutex // keeps each write whole

	mu        sync.Mutex
	listeners map[*listener]struct{}
}

// listener is one client's stream. Its channel has no buffer, so a slow client slows the process instead of filling memory.
type listener struct {
	output chan envd.Output
	gone   chan struct{}
}

func (p *process) listen() *listener {
	l := &listener{output: make(chan envd.Output), gone: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listeners[l] = struct{}{}
	return l
}

func (p *process) leave(l *listener) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.listeners, l)
	close(l.gone)
}

// pump hands a stream's output to the listeners, and discards it while there are none.
func (p *process) pump(stream *os.File, wrap func([]byte) envd.Output) {
	p.pumps.Go(func() {
		defer stream.Close()
		// Most commands print little, and hundreds may be open at once.
		buf := make([]byte, 1<<10)
		for {
			n, err := stream.Read(buf)
			if err != nil {
				return
			}
			p.mu.Lock()
			listeners := slices.Collect(maps.Keys(p.listeners))
			p.mu.Unlock()
			for _, l := range listeners {
				select {
				case l.output <- wrap(bytes.Clone(buf[:n])):
				case <-l.gone:
				}
			}
			if n == len(buf) && n < outputChunk {
				buf = make([]byte, outputChunk)
			}
		}
	})
}

// finish waits for the command's end, killing all that it started if that comes after deadline.
func (p *process) finish(deadline time.Time) {
	if !deadline.IsZero() {
		defer time.AfterFunc(time.Until(deadline), p.killTree).Stop()
	}
	<-p.reaped
	if p.alone {
		_ = writeControl(p.cgroup+"/cgroup.kill", "1") // as in killTree
	}
	drained := make(chan struct{})
	go func() { p.pumps.Wait(); close(drained) }()
	var patience <-chan time.Time
	if p.status.Signaled() {
		patience = time.After(drainAfterSignal)
	}
	select {
	case <-drained:
	case <-patience:
	}
	if p.stdin != nil {
		_ = p.stdin.Close() // the client may have closed it
	}
	p.end = p.describeEnd()
	close(p.ended)
}

func (p *process) killTree() {
	p.killed.Store(true)
	_ = writeControl(p.cgroup+"/cgroup.kill", "1") // fails only if the cgroup is gone, and so empty
}

func (p *process) describeEnd() envd.End {
	end := envd.End{ExitCode: p.status.ExitStatus(), Exited: p.status.Exited()}
	end.Status = fmt.Sprintf("exit status %d", end.ExitCode)
	if p.status.Signaled() {
		end.Status = "signal: " + p.status.Signal().String()
	}
	if end.ExitCode != 0 {
		end.Error = end.Status
	}
	// A shell reports a killed child as 128 plus the signal.
	sigkill := p.status.Signal() == syscall.SIGKILL || end.ExitCode == 128+int(syscall.SIGKILL)
	if sigkill && !p.killed.Load() && oomKills() > p.oomKills {
		end.Error += " (the sandbox ran out of memory)"
	}
	return end
}

func (p *process) signal(ctx context.Context, sig syscall.Signal) error {
	if sig == syscall.SIGKILL {
		p.killed.Store(true)
	}
	select {
	case <-p.reaped:
		// Only children that keep its output open are left, and its PID may be another's by now.
		if sig == syscall.SIGKILL {
			p.killTree()
		}
		return nil
	default:
	}
	if err := syscall.Kill(p.info.PID, sig); err != nil || sig != syscall.SIGKILL {
		return err
	}
	// Callers expect the PID to be gone when the answer comes, from the list too.
	select {
	case <-p.ended:
	case <-ctx.Done():
	case <-time.After(5 * time.Second):
	}
	return nil
}

var (
	errNoStdin    = errors.New("the process has no open stdin; start it with stdin enabled")
	errNoTerminal = errors.New("the process has no terminal")
)

// write sends input, waiting while the process does not read it.
func (p *process) write(ctx context.Context, in envd.Input) error {
	target, data, missing := p.stdin, in.Stdin, errNoStdin
	if in.PTY != nil {
		target, data, missing = p.terminal, in.PTY, errNoTerminal
	}
	if target == nil {
		return missing
	}
	p.inputMu.Lock()
	defer p.inputMu.Unlock()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() { _ = target.SetWriteDeadline(time.Now()); close(interrupted) })
	_, err := target.Write(data)
	if !stop() {
		<-interrupted
		_ = target.SetWriteDeadline(time.Time{})
	}
	if errors.Is(err, os.ErrClosed) || errors.Is(err, syscall.EPIPE) {
		return missing
	}
	return err
}
