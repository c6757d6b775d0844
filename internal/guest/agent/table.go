package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"agentenv/internal/guest/envd"
)

// resultLife is how long a client can still connect to an ended process for its result.
const resultLife = 30 * time.Second

// processTable knows the agent's commands, and as init reaps every orphan too.
type processTable struct {
	cgroup   string // the parent of each command's cgroup
	freezer  *freezer
	activity *activity
	// forkExec is syscall.ForkExec, except in tests, which can neither change the user nor join a cgroup.
	forkExec func(program string, argv []string, attr *syscall.ProcAttr) (pid int, err error)
	// spawning is read-locked from a fork until its PID is in the table.
	spawning sync.RWMutex

	mu          sync.Mutex
	byPID       map[int]*process
	lastCgroup  int
	idleCgroups []string // of ended commands, until they are empty
}

func newProcessTable(cgroup string, f *freezer, a *activity) *processTable {
	return &processTable{cgroup: cgroup, freezer: f, activity: a, forkExec: syscall.ForkExec, byPID: map[int]*process{}}
}

// reapOn reaps the children that have ended at each signal, until the channel is closed.
func (t *processTable) reapOn(signals <-chan os.Signal) {
	for range signals {
		t.reap()
	}
}

func (t *processTable) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if errors.Is(err, syscall.EINTR) {
			continue
		}
		if pid <= 0 {
			return
		}
		p := t.unreaped(pid)
		if p == nil {
			// It is an orphan, or a command that ended before its spawn had put it in the table. Wait for the spawns to find out.
			t.spawning.Lock()
			p = t.unreaped(pid)
			t.spawning.Unlock()
		}
		if p != nil {
			p.status = status
			close(p.reaped)
		}
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (t *processTable) unreaped(pid int) *process {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.byPID[pid]; p != nil && !closed(p.reaped) {
		return p
	}
	return nil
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

func (t *processTable) newCgroup() (string, error) {
	t.mu.Lock()
	t.lastCgroup++
	dir := fmt.Sprintf("%s/%d", t.cgroup, t.lastCgroup)
	t.mu.Unlock()
	return dir, os.Mkdir(dir, 0o755)
}

// retireCgroup removes the cgroup of an ended command. One that still has processes, such as a daemon, is tried again at each later call.
func (t *processTable) retireCgroup(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.idleCgroups = slices.DeleteFunc(append(t.idleCgroups, dir), func(dir string) bool {
		return !errors.Is(syscall.Rmdir(dir), syscall.EBUSY)
	})
}

// supervise waits for a started process to end, and removes it from the table resultLife later.
func (t *processTable) supervise(p *process, deadline time.Time) {
	command := p.info.Config
	t.activity.log("process %d started: %.200s", p.info.PID, strings.Join(append([]string{command.Cmd}, command.Args...), " "))
	p.finish(deadline)
	t.activity.log("process %d ended: %s", p.info.PID, cmp.Or(p.end.Error, p.end.Status))
	t.retireCgroup(p.cgroup)
	time.AfterFunc(resultLife, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.byPID[p.info.PID] == p {
			delete(t.byPID, p.info.PID)
		}
	})
}
