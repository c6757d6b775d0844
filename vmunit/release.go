package vmunit

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"
)

const (
	// maxReleases bounds the slots that are cleared away at once. The others' time limits have not begun yet.
	maxReleases = 64
	// The pauses between tries at clearing away a slot double from the first to the last.
	firstReleaseDelay, lastReleaseDelay = 100 * time.Millisecond, 30 * time.Second
)

// release clears away a stopped slot, however far it got. What the store or the supervisor refuses is asked for again in the background.
func (s *Slot) release() {
	p := s.pool
	if err := s.clearAway(); err != nil {
		slog.Warn("a slot was not cleared away; trying again", "slot", s.Name, "error", err)
		p.wg.Go(func() {
			for delay := firstReleaseDelay; err != nil; delay = min(2*delay, lastReleaseDelay) {
				select {
				case <-time.After(delay):
					err = s.clearAway()
				case <-p.ctx.Done():
					return
				}
			}
		})
	}
	p.mu.Lock()
	delete(p.slots, s.Name)
	p.mu.Unlock()
	close(s.released)
}

// clearAway may be repeated until it succeeds. The folder goes last, since that is what a later process would find.
func (s *Slot) clearAway() error {
	p := s.pool
	p.releasing <- struct{}{}
	defer func() { <-p.releasing }()
	ctx, cancel := context.WithTimeout(context.Background(), storeLimit)
	defer cancel()
	// First, because a VMM that waits for a read cannot exit.
	err := p.Files.CloseSlot(ctx, s.Name)
	if storeEnded(err) {
		err = nil
	}
	if s.process != nil {
		select {
		case <-s.process.Exited():
		case <-ctx.Done():
			err = errors.Join(err, errors.New("its VMM has not exited"))
		}
	}
	if s.ns != nil {
		_ = s.ns.Close() // fails only the second time
	}
	if err = errors.Join(err, p.Supervisor.releaseVM(ctx, s.Name)); err != nil {
		return err
	}
	p.Network.Disconnect(s.link)
	if err := os.RemoveAll(s.dir()); err != nil {
		return err
	}
	p.Network.Release(s.link)
	return nil
}
