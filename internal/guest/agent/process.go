package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/guest/envd"
)

// lateOutput is how long output may still arrive from the children of a command that has exited, such as a tee.
const lateOutput = 200 * time.Millisecond

// process is a command that the agent started.
type process struct {
	info envd.ProcessInfo
	// pid is the agent's number for it. Under systemd, the sandbox and its clients know it by another, which info has.
	pid int
	// cgroup is a path inside sandbox, the cgroup of all processes.
	sandbox  *os.Root
	cgroup   string
	alone    bool // whatever it has started is killed when it exits
	hidden   bool
	recordID string
	outputs  []*os.File
	// At most one of these is set. A command without input has neither.
	stdin, terminal *os.File
	// terminalHold keeps the command's end of the terminal open until it exits. Otherwise one that closes its streams would be hung up on.
	terminalHold *os.File

	reaped   chan struct{} // closed once status is set
	status   syscall.WaitStatus
	killed   atomic.Bool // set if the agent sent SIGKILL, which then does not mean a lack of memory
	oomKills int         // the sandbox's count when it started
	pumps    sync.WaitGroup
	ended    chan struct{} // closed once end is set, after the last output
	end      envd.End
	endedAt  time.Time
	// reported is set once a client has been sent the end.
	reported atomic.Bool

	inputMu sync.Mutex // keeps each write whole

	mu        sync.Mutex
	listeners map[*listener]struct{}
	output    envd.Excerpt
	// delivered is the offset up to which clients have been given the output.
	delivered int64
}

// listener is one client's stream. Its channel has no buffer, so a slow client slows the process instead of filling memory.
type listener struct {
	// missed comes before output.
	missed []envd.Output
	output chan envd.Output
	gone   chan struct{}
}

func (p *process) listen() *listener {
	l := &listener{output: make(chan envd.Output), gone: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listeners[l] = struct{}{}
	l.missed = p.takeMissedLocked()
	return l
}

func (p *process) leave(l *listener) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.listeners, l)
	close(l.gone)
}

// finish waits for the command's end, killing all that it started if that comes after deadline.
// A command ends with its process. Children that it leaves running go on, even if they keep its output open.
func (p *process) finish(deadline time.Time) {
	stop := func() bool { return false }
	if !deadline.IsZero() {
		stop = time.AfterFunc(time.Until(deadline), p.killTree).Stop
	}
	<-p.reaped
	stop()
	closeAll(p.terminalHold)
	if p.alone {
		p.killCgroup()
	}
	drained := make(chan struct{})
	go func() { p.pumps.Wait(); close(drained) }()
	select {
	case <-drained:
	case <-time.After(lateOutput):
		for _, stream := range p.outputs {
			_ = stream.SetReadDeadline(time.Now()) // its pump may have closed it
		}
		if !p.killed.Load() { // a kill does not wait for a client that has stopped reading
			<-drained
		}
	}
	if p.stdin != nil {
		_ = p.stdin.Close() // the client may have closed it
	}
	p.end, p.endedAt = p.describeEnd(), time.Now()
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
	if sigkill && !p.killed.Load() && oomKills(p.sandbox) > p.oomKills {
		end.Error += " (the sandbox ran out of memory)"
	}
	return end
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
