package vmunit

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"
)

const (
	// maxReleases bounds the slots that are cleaned up at once. The timeout of each starts only when it has its turn.
	maxReleases = 64
	// The delay between attempts to clean up a slot doubles from the first to the last.
	firstReleaseDelay, lastReleaseDelay = 100 * time.Millisecond, 30 * time.Second
)

// release cleans up a stopped slot, however far its start got. If the store or the supervisor fails, it retries in the background.
func (s *Slot) release() {
	p := s.pool
	if err := s.cleanUp(); err != nil {
		slog.Warn("a slot was not cleared away; trying again", "slot", s.Name, "error", err)
		p.wg.Go(func() {
			for delay := firstReleaseDelay; err != nil; delay = min(2*delay, lastReleaseDelay) {
				select {
				case <-time.After(delay):
					err = s.cleanUp()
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

// cleanUp may be repeated until it succeeds. It removes the slot's folder last, since a later process finds leftover slots by their folders.
func (s *Slot) cleanUp() error {
	p := s.pool
	p.releasing <- struct{}{}
	defer func() { <-p.releasing }()
	ctx, cancel := context.WithTimeout(context.Background(), storeTimeout)
	defer cancel()
	// Close the files first, because a VMM that waits for a read cannot exit.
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
