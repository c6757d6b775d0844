package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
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
	alone  bool // whatever it has started is killed when it exits
	// At most one of these is set. A command without input has neither.
	stdin, terminal *os.File

	reaped   chan struct{} // closed once status is set
	status   syscall.WaitStatus
	killed   atomic.Bool // set if the agent sent SIGKILL, which then does not mean a lack of memory
	oomKills int         // the sandbox's count when it started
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
		p.killCgroup()
	}
	drained := make(chan struct{})
	go func() { p.pumps.Wait(); close(drained) }()
	var giveUp <-chan time.Time
	if p.status.Signaled() {
		giveUp = time.After(drainAfterSignal)
	}
	select {
	case <-drained:
	case <-giveUp:
	}
	if p.stdin != nil {
		_ = p.stdin.Close() // the client may have closed it
	}
	p.end = p.describeEnd()
	close(p.ended)
}

func (p *process) killTree() {
	p.killed.Store(true)
	p.killCgroup()
}

func (p *process) killCgroup() {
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
	if sigkill && !p.killed.Load() && oomKills(filepath.Dir(p.cgroup)) > p.oomKills {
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
		// The command has exited, and its PID may have been reused. Only children that keep its output open are left to kill.
		if sig == syscall.SIGKILL {
			p.killTree()
		}
		return nil
	default:
	}
	if err := syscall.Kill(p.info.PID, sig); err != nil || sig != syscall.SIGKILL {
		return err
	}
	// Wait for the end, since callers expect a killed process to be gone from the list when the answer comes.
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
	target := p.stdin
	data := in.Stdin
	missing := errNoStdin
	if in.PTY != nil {
		target = p.terminal
		data = in.PTY
		missing = errNoTerminal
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
