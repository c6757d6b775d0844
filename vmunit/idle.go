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
	// burstMemory is how long the slots that a burst needed are kept with no claim.
	burstMemory = 5 * time.Minute
	// maxFillers keeps systemd, which has one thread, busy without a queue in front of other calls.
	maxFillers = 16
)

// settleTime is how long work that can wait leaves a VM alone, for its first command. A host on which its start took long is as slow with that.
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
	if err != nil {
		return err
	}
	// Each worker counts its slot as coming before it starts it, and the filler is the only one that adds to p.idle.
	var mu sync.Mutex
	var coming int
	next := func(started *Slot) bool {
		mu.Lock()
		defer mu.Unlock()
		if started != nil {
			p.idle <- started
			coming--
		}
		if ctx.Err() != nil || len(p.idle)+coming >= p.addExtra(0) {
			return false
		}
		coming++
		return true
	}
	var g errgroup.Group
	for range min(max(1, runtime.NumCPU()/4), maxFillers) {
		g.Go(func() (err error) {
			for s := (*Slot)(nil); err == nil && next(s); {
				s, err = p.start(ctx, program, *p.lastSize.Load())
			}
			return err
		})
	}
	return g.Wait()
}
