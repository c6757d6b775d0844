package vmunit

import (
	"context"
	"log/slog"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// burstMemory is how long the slots that a burst needed are kept with no claim.
	burstMemory = 5 * time.Minute
	// A refill lets a VM that has just started run its first command, unless the idle slots are running out.
	minRefillDelay, maxRefillDelay = 500 * time.Millisecond, 10 * time.Second
)

// takeIdle returns an idle slot that runs program, and kills those before it that do not.
func (p *Pool) takeIdle(program string) *Slot {
	for {
		select {
		case s := <-p.idle:
			if s.life.Err() == nil && s.program == program {
				return s
			}
			s.Kill()
		default:
			return nil
		}
	}
}

// Refill starts idle slots in the background. Call it once a claimed VM is up, so that the two do not compete.
// A host on which that took long is as slow with the VM's first command.
func (p *Pool) Refill(took time.Duration) {
	select {
	case p.refill <- min(max(minRefillDelay, 3*took), maxRefillDelay):
	default:
	}
}

// addExtra changes the number of idle slots that are wanted beyond Idle, and returns how many are wanted in all.
func (p *Pool) addExtra(n int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.extra = min(max(0, p.extra+n), cap(p.idle)-p.Idle)
	return p.Idle + p.extra
}

func (p *Pool) keepFull(ctx context.Context) {
	for {
		var delay time.Duration
		select {
		case delay = <-p.refill:
		case <-time.After(burstMemory):
			for wanted := p.addExtra(-cap(p.idle)); len(p.idle) > wanted; {
				select {
				case s := <-p.idle:
					s.Kill()
				default:
				}
			}
			continue
		case <-ctx.Done():
			return
		}
		// On a host with few cores, starting a slot would slow that VM down.
		if runtime.NumCPU() < 8 && 2*len(p.idle) >= p.addExtra(0) {
			select {
			case <-time.After(delay):
			case <-ctx.Done():
			}
		}
		if err := p.fill(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot start an idle slot", "error", err)
		}
	}
}

func (p *Pool) fill(ctx context.Context) error {
	_, program, err := p.probe(ctx)
	for err == nil && ctx.Err() == nil && len(p.idle) < p.addExtra(0) {
		var g errgroup.Group
		for range min(p.addExtra(0)-len(p.idle), max(1, runtime.NumCPU()/4)) {
			g.Go(func() error {
				s, err := p.start(ctx, program)
				if err == nil {
					p.idle <- s
				}
				return err
			})
		}
		err = g.Wait()
	}
	return err
}
