package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

// resultLife is how long a client can still connect to an ended process whose result another has had.
const resultLife = 30 * time.Second

// processTable knows the agent's commands, and as init reaps every orphan too.
type processTable struct {
	cgroup   *os.Root // the sandbox's
	freezer  *freezer
	activity *activity
	// forkExec is syscall.ForkExec, except in tests, which can neither change the user nor join a cgroup.
	forkExec func(program string, argv []string, attr *syscall.ProcAttr) (pid int, err error)
	// spawning is read-locked from a fork until its PID is in the table.
	spawning sync.RWMutex
	// namespace is systemd's, in which commands then run. It is nil without systemd.
	namespace atomic.Pointer[pidNamespace]

	mu          sync.Mutex
	byPID       map[int]*process // by the number that clients know
	children    map[int]*process // by the agent's number, until they are reaped
	results     []*process       // of byPID, those that have ended and still have their output, oldest first
	lastCgroup  int
	idleCgroups []string // of ended commands, until they are empty
}

func newProcessTable(cgroup *os.Root, f *freezer, a *activity) *processTable {
	return &processTable{cgroup: cgroup, freezer: f, activity: a, forkExec: syscall.ForkExec, byPID: map[int]*process{}, children: map[int]*process{}}
}

func (t *processTable) newProcess(info envd.ProcessInfo) *process {
	return &process{
		info: info, sandbox: t.cgroup, oomKills: oomKills(t.cgroup),
		reaped: make(chan struct{}), ended: make(chan struct{}), listeners: map[*listener]struct{}{},
		output: envd.Excerpt{Head: guest.KeptOutput, Tail: maxMissed},
	}
}

// reapOn reaps the children that have ended at each signal, until the channel is closed.
func (t *processTable) reapOn(signals <-chan os.Signal) {
	for range signals {
		for t.reap() {
		}
	}
}

// reap reaps one child, and reports whether there may be more.
func (t *processTable) reap() bool {
	if t.namespace.Load() != nil { // a spawn reads its child's number there from /proc, which a reaped child has left
		t.spawning.Lock()
		defer t.spawning.Unlock()
		return t.reapWith(t.takeChild)
	}
	return t.reapWith(func(pid int) *process {
		if p := t.takeChild(pid); p != nil {
			return p
		}
		// It is an orphan, or a command that ended before its spawn had put it in the table. Wait for the spawns to find out.
		t.spawning.Lock()
		defer t.spawning.Unlock()
		return t.takeChild(pid)
	})
}

func (t *processTable) reapWith(take func(pid int) *process) bool {
	var status syscall.WaitStatus
	pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
	if pid <= 0 {
		return errors.Is(err, syscall.EINTR)
	}
	if p := take(pid); p != nil {
		p.status = status
		close(p.reaped)
	}
	return true
}

func (t *processTable) takeChild(pid int) *process {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.children[pid]
	delete(t.children, pid)
	return p
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// find returns a process, or nil. One that has ended counts only if orEnded is set.
func (t *processTable) find(sel envd.Selector, orEnded bool) *process {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := t.byPID[sel.PID]
	if sel.Tag != "" {
		for _, p := range t.byPID {
			if p.info.Tag == sel.Tag && (found == nil || closed(found.ended)) {
				found = p
			}
		}
	}
	if found == nil || !orEnded && closed(found.ended) {
		return nil
	}
	return found
}

func (t *processTable) running() []envd.ProcessInfo {
	t.mu.Lock()
	defer t.mu.Unlock()
	list := []envd.ProcessInfo{}
	for _, p := range t.byPID {
		if !closed(p.ended) {
			list = append(list, p.info)
		}
	}
	slices.SortFunc(list, func(a, b envd.ProcessInfo) int { return cmp.Compare(a.PID, b.PID) })
	return list
}

func (t *processTable) nextCgroup() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastCgroup++
	return fmt.Sprintf("%s/%d", commandsCgroup, t.lastCgroup)
}

// retireCgroup removes the cgroup of an ended command. One that still has processes, such as a daemon, is tried again at each later call.
func (t *processTable) retireCgroup(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.idleCgroups = slices.DeleteFunc(append(t.idleCgroups, dir), func(dir string) bool {
		return !errors.Is(t.cgroup.Remove(dir), syscall.EBUSY)
	})
}

// supervise waits for a started process to end, and keeps its result for a while.
func (t *processTable) supervise(p *process, deadline time.Time) {
	command := p.info.Config
	log := t.activity.log
	if p.hidden {
		log = func(string, ...any) {}
	}
	log("process %d started: %.200s", p.info.PID, strings.Join(command.Shown(), " "))
	p.finish(deadline)
	if p.status.Signaled() && !p.killed.Load() && t.namespace.Load().shuttingDown() {
		return // the VM is about to end, and its clients then learn why
	}
	close(p.ended)
	log("process %d ended: %s", p.info.PID, cmp.Or(p.end.Error, p.end.Status))
	t.retireCgroup(p.cgroup)
	if !p.hidden {
		t.keepResult(p)
		time.AfterFunc(resultLife, func() { t.expire(p) })
	}
}
