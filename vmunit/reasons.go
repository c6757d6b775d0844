package vmunit

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"agentenv/internal/localrpc"
)

// StoreEnded is the reason for the end of a VM that has outlived its store. FUSE cannot be attached again, so none survives that.
const StoreEnded = "the store that served its memory ended"

// storeEnded judges the error of a call about a slot that the store once had.
func storeEnded(err error) bool {
	return errors.Is(err, localrpc.ErrUnavailable) || errors.Is(err, fs.ErrNotExist)
}

// lastWords says why a VMM has ended unasked.
func (s *Slot) lastWords() error {
	ctx, cancel := context.WithTimeout(context.Background(), storeLimit)
	defer cancel()
	console, err := s.pool.Files.Console(ctx, s.Name)
	if storeEnded(err) {
		return fmt.Errorf("%w: %s", ErrStopped, StoreEnded)
	}
	if cause := s.pool.Supervisor.endOfVM(ctx, s.Name); cause != "" {
		return fmt.Errorf("%w: %s", ErrStopped, cause)
	}
	return exitReason(console)
}

// exitReason quotes the VMM's last words, which are the guest's too when its kernel panicked.
func exitReason(console string) error {
	var kept []string
	for line := range strings.Lines(console) {
		if line = strings.TrimSpace(line); line != "" {
			kept = append(kept, line[:min(len(line), 300)])
		}
		// The cause of a panic comes before its long trace, and the store's word on damage before the VMM's.
		if strings.Contains(line, "Kernel panic") || strings.HasPrefix(line, "agentenv: a read of memory") {
			break
		}
	}
	if len(kept) == 0 {
		return fmt.Errorf("%w: its VMM exited or was killed", ErrStopped)
	}
	return fmt.Errorf("%w: its VMM exited after printing %q", ErrStopped, strings.Join(kept[max(0, len(kept)-4):], " | "))
}
