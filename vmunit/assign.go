package vmunit

import (
	"context"
	"fmt"
	"log/slog"
	"time"
)

// limits are the most that a VMM may use of the host.
type limits struct{ memoryMiB, cpus int }

func limitsOf(size Size, overheadMiB int) limits {
	// The extra 64th of memory is for the host's page tables and KVM's. The extra CPU is for the thread that serves the devices.
	return limits{size.MemoryMiB + size.MemoryMiB/64 + overheadMiB, size.VCPUs + 1}
}

// Resize sets the size whose limits the next Assign gives the unit.
func (s *Slot) Resize(size Size) { s.wanted = limitsOf(size, s.overheadMiB) }

// Assign runs start, and gives a claimed slot's unit its description and limits.
//
// Either call to systemd takes longer than all the rest of a start. So an idle slot already has the limits of the last claim,
// and its description is set later. Assign waits for systemd only if the limits differ, and runs start meanwhile,
// since a guest is bounded by its own RAM and CPUs in any case.
func (s *Slot) Assign(ctx context.Context, description string, start func() error) error {
	s.description.Store(&description)
	if s.limits == s.wanted {
		began := time.Now()
		if err := start(); err != nil {
			return err
		}
		delay := settleTime(time.Since(began))
		s.pool.wg.Go(func() { s.describeAfter(delay) })
		return nil
	}
	limited := make(chan error, 1)
	go func() { limited <- s.pool.Supervisor.updateVM(ctx, s.Name, description, &s.wanted) }()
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
	ctx, cancel := context.WithTimeout(s.life, storeTimeout)
	defer cancel()
	s.describing.Lock()
	defer s.describing.Unlock()
	if err := s.pool.Supervisor.updateVM(ctx, s.Name, *s.description.Load(), nil); err != nil && s.life.Err() == nil {
		slog.Warn("cannot name a VM's unit after its sandbox", "slot", s.Name, "error", err)
	}
}
