package vmunit

import (
	"context"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// burstTimeout is how long after the last refill the extra idle slots that a burst needed are killed.
	burstTimeout = 5 * time.Minute
	// maxFillers bounds the idle slots that start at once. systemd has one thread, and more would only delay other calls to it.
	maxFillers = 16
)

// settleTime is how long background work waits after a VM's start, so as not to slow its first command.
// It grows with the time that the start took, since a host that is slow to start a VM is also slow to run a command.
func settleTime(start time.Duration) time.Duration {
	return min(max(500*time.Millisecond, 3*start), 10*time.Second)
}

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
func (p *Pool) Refill(took time.Duration) {
	select {
	case p.refill <- settleTime(took):
	default:
	}
}

// wantedIdle is how many idle slots a refill aims for.
func (p *Pool) wantedIdle() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.Idle + p.extra
}

// addExtra makes the pool keep one more idle slot, up to MaxIdle.
func (p *Pool) addExtra() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.extra = min(p.extra+1, cap(p.idle)-p.Idle)
}

// dropExtra goes back to keeping Idle slots, and kills the others.
func (p *Pool) dropExtra() {
	p.mu.Lock()
	p.extra = 0
	p.mu.Unlock()
	for len(p.idle) > p.Idle {
		select {
		case s := <-p.idle:
			s.Kill()
		default: // a claim has just taken it
		}
	}
}

func (p *Pool) keepFull(ctx context.Context) {
	for {
		var delay time.Duration
		select {
		case delay = <-p.refill:
		case <-time.After(burstTimeout):
			p.dropExtra()
			continue
		case <-ctx.Done():
			return
		}
		// On a host with few cores, starting a slot would slow down the VM that has just started. Wait, unless idle slots are running out.
		if runtime.NumCPU() < 8 && 2*len(p.idle) >= p.wantedIdle() {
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
	if err != nil {
		return err
	}
	// Each worker counts its slot in coming before it starts it. Nothing else adds to p.idle, so the send below never blocks.
	var mu sync.Mutex
	var coming int
	next := func(started *Slot) bool {
		mu.Lock()
		defer mu.Unlock()
		if started != nil {
			p.idle <- started
			coming--
		}
		if ctx.Err() != nil || len(p.idle)+coming >= p.wantedIdle() {
			return false
		}
		coming++
		return true
	}
	var g errgroup.Group
	for range min(max(1, runtime.NumCPU()/4), maxFillers) {
		g.Go(func() (err error) {
			var started *Slot
			for next(started) {
				if started, err = p.start(ctx, program, *p.lastSize.Load()); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return g.Wait()
}
