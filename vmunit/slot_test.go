package vmunit

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"agentenv/vmunit/network"
)

// lateSupervisor answers only with what it is sent.
type lateSupervisor struct {
	Supervisor
	answer    chan error
	described chan string
}

func (s lateSupervisor) updateVM(_ context.Context, _, description string, l *limits) error {
	if l == nil {
		s.described <- description
		return nil
	}
	return <-s.answer
}

func (s lateSupervisor) releaseVM(context.Context, string) error { return <-s.answer }

type noFiles struct{ Files }

func (noFiles) CloseSlot(context.Context, string) error { return nil }

func newLatePool(t *testing.T) (*Pool, lateSupervisor) {
	supervisor := lateSupervisor{answer: make(chan error), described: make(chan string, 2)}
	host, err := network.Isolated()
	if err != nil {
		t.Skipf("this needs root, as make test has: %v", err)
	}
	t.Cleanup(host.Close)
	dir := t.TempDir()
	p, err := NewPool(t.Context(), Config{Supervisor: supervisor, Files: noFiles{}, Network: host, Dir: filepath.Join(dir, "slots"), KernelsDir: dir}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return p, supervisor
}

func TestAVMStartsWhileOtherLimitsAreSetAndNeverWithoutThem(t *testing.T) {
	noLimits, noStart := errors.New("no limits"), errors.New("no start")
	p, supervisor := newLatePool(t)
	defer p.Close()
	for _, c := range []struct{ limits, start, want error }{
		{nil, nil, nil}, {noLimits, nil, noLimits}, {nil, noStart, noStart}, {noLimits, noStart, noStart},
	} {
		slot := p.newSlot("slot", 0)
		slot.wanted = limits{memoryMiB: 1}
		err := slot.Assign(t.Context(), "", func() error {
			supervisor.answer <- c.limits
			return c.start
		})
		if !errors.Is(err, c.want) {
			t.Errorf("limits %v and start %v gave %v", c.limits, c.start, err)
		}
	}
}

func TestASlotThatHasItsLimitsIsDescribedAfterItsStartAndBeforeThePoolCloses(t *testing.T) {
	p, supervisor := newLatePool(t)
	slot := p.newSlot("slot", 0)
	for _, description := range []string{"standby", "sandbox"} {
		if err := slot.Assign(t.Context(), description, func() error { return nil }); err != nil {
			t.Fatal(err)
		}
	}
	p.Close()
	if <-supervisor.described; <-supervisor.described != "sandbox" {
		t.Error("the unit is left with an old description")
	}
}

func TestARefusedStopIsAskedForAgain(t *testing.T) {
	p, supervisor := newLatePool(t)
	slot := p.newSlot("slot", 0)
	if err := os.Mkdir(slot.dir(), 0o700); err != nil {
		t.Fatal(err)
	}
	go slot.release()
	for range 2 {
		supervisor.answer <- errors.New("too many calls")
		if <-slot.Released(); os.Mkdir(slot.dir(), 0o700) == nil {
			t.Fatal("a later process would not find the unit that is left")
		}
	}
	supervisor.answer <- nil
	p.Close()
	if _, err := os.Stat(slot.dir()); err == nil {
		t.Error("the slot's folder is left")
	}
}
