package agent

import (
	"os/exec"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/guest/envd"
)

func TestAKilledCommandIsNoLongerListed(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "sleep", "1000")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p := &process{info: envd.ProcessInfo{PID: cmd.Process.Pid}, reaped: make(chan struct{}), ended: make(chan struct{})}
	table := &processTable{byPID: map[int]*process{p.info.PID: p}}
	p.pumps.Add(1) // as when a child keeps its output open
	defer p.pumps.Done()
	go p.finish(time.Time{})
	go func() {
		_ = cmd.Wait()
		p.status = cmd.ProcessState.Sys().(syscall.WaitStatus)
		close(p.reaped)
	}()
	if err := p.signal(t.Context(), syscall.SIGKILL); err != nil || len(table.running()) > 0 {
		t.Errorf("after a kill (%v), the list is %v", err, table.running())
	}
}
