package vmunit

import (
	"context"
	"errors"
	"testing"
)

// lateSupervisor answers a claim only with what it is sent.
type lateSupervisor struct {
	Supervisor
	answer chan error
}

func (s lateSupervisor) claimVM(context.Context, string, string, Size, int) error { return <-s.answer }

func TestAVMStartsWhileItsLimitsAreSetAndNeverWithoutThem(t *testing.T) {
	noLimits, noStart := errors.New("no limits"), errors.New("no start")
	for _, c := range []struct{ limits, start, want error }{
		{nil, nil, nil}, {noLimits, nil, noLimits}, {nil, noStart, noStart}, {noLimits, noStart, noStart},
	} {
		supervisor := lateSupervisor{answer: make(chan error)}
		slot := &Slot{pool: &Pool{Config: Config{Supervisor: supervisor}}}
		err := slot.Assign(t.Context(), "", func() error {
			supervisor.answer <- c.limits
			return c.start
		})
		if !errors.Is(err, c.want) {
			t.Errorf("limits %v and start %v gave %v", c.limits, c.start, err)
		}
	}
}
