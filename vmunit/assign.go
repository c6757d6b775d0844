package vmunit

import (
	"context"
	"fmt"
	"log/slog"
	"time"
)

// limits are the most that a VMM may use of the host.
type limits struct{ memoryMiB, cpus int }

func limitsOf(size Size, program Program) limits {
	// The 64th part is for the host's page tables and KVM's, and the further CPU for the thread that serves the devices.
	return limits{size.MemoryMiB + size.MemoryMiB/64 + program.OverheadMiB, size.VCPUs + 1}
}

// Assign runs start, and sees to it that a claimed slot's unit gets its description and has its limits.
// systemd takes longer over either than all the rest of our work. So a slot is started with the limits of the last claim, and is
// described afterwards. Only other limits are waited for; meanwhile a guest is bounded by its own RAM and CPUs.
func (s *Slot) Assign(ctx context.Context, description string, start func() error) error {
	s.description.Store(&description)
	if s.limits == s.wanted {
		began := time.Now()
		err := start()
		if err == nil {
			delay := settleTime(time.Since(began))
			s.pool.wg.Go(func() { s.describeAfter(delay) })
		}
		return err
	}
	limited := make(chan error, 1)
	go func() { limited <- s.pool.Supervisor.changeVM(ctx, s.Name, description, &s.wanted) }()
	failed := start()
	if err := <-limited; err != nil && failed == nil {
		return fmt.Errorf("set the limits of the VM's unit: %w", err)
	}
	s.limits = s.wanted
	return failed
}

func (s *Slot) describeAfter(delay time.Duration) {
	select {
	case <-time.After(delay):
	case <-s.pool.ctx.Done():
	case <-s.life.Done():
		return
	}
	ctx, cancel := context.WithTimeout(s.life, storeLimit)
	defer cancel()
	s.describing.Lock()
	defer s.describing.Unlock()
	if err := s.pool.Supervisor.changeVM(ctx, s.Name, *s.description.Load(), nil); err != nil && s.life.Err() == nil {
		slog.Warn("cannot name a VM's unit after its sandbox", "slot", s.Name, "error", err)
	}
}
