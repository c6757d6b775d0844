package vmunit

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"agentenv/internal/localrpc"
)

// StoreEnded is the reason for the end of a VM that has outlived its store. FUSE cannot be attached again, so none survives that.
const StoreEnded = "the store that served its memory ended"

// storeEnded reports whether err, from a call about a slot that the store once had, means that the store is down or has been restarted.
func storeEnded(err error) bool {
	return errors.Is(err, localrpc.ErrUnavailable) || errors.Is(err, fs.ErrNotExist)
}

// exitCause says why a VMM has ended that we did not kill.
func (s *Slot) exitCause() error {
	ctx, cancel := context.WithTimeout(context.Background(), storeTimeout)
	defer cancel()
	console, err := s.pool.Files.Console(ctx, s.Name)
	if storeEnded(err) {
		return fmt.Errorf("%w: %s", ErrStopped, StoreEnded)
	}
	if cause := s.pool.Supervisor.vmEndCause(ctx, s.Name); cause != "" {
		return fmt.Errorf("%w: %s", ErrStopped, cause)
	}
	return exitReason(console)
}

// lastWords are what a kernel prints as it is shut down, with the reason that each gives.
var lastWords = map[string]string{
	"reboot: Restarting system":       "its guest was rebooted",
	"reboot: System halted":           "its guest was halted",
	"reboot: Power down":              "its guest was powered off",
	"reboot: Power off not available": "its guest was powered off",
}

// ShutdownReason says how a guest was shut down, going by the end of its VMM's output. It returns "" if that does not tell.
func ShutdownReason(console string) string {
	const after = 8 // the lines that a VMM may print after the kernel's last
	lines := strings.Split(console, "\n")
	for _, line := range slices.Backward(lines[max(0, len(lines)-after):]) {
		for words, reason := range lastWords {
			if strings.Contains(line, words) {
				return reason
			}
		}
	}
	return ""
}

// exitReason goes by the last lines of a VMM's output, which include the guest's console.
func exitReason(console string) error {
	if reason := ShutdownReason(console); reason != "" && !strings.Contains(console, "Kernel panic") {
		return fmt.Errorf("%w: %s", ErrStopped, reason)
	}
	var kept []string
	for line := range strings.Lines(console) {
		line = strings.TrimSpace(line)
		if line != "" {
			kept = append(kept, line[:min(len(line), 300)])
		}
		// Stop at the line with the cause. A kernel panic is followed by a long trace, and the store's report of damage by the VMM's own errors.
		if strings.Contains(line, "Kernel panic") || strings.HasPrefix(line, "agentenv: a read of memory") {
			break
		}
	}
	if len(kept) == 0 {
		return fmt.Errorf("%w: its VMM exited or was killed", ErrStopped)
	}
	what := "its VMM exited"
	if strings.Contains(kept[len(kept)-1], "Kernel panic") {
		what = "its guest's kernel panicked"
	}
	return fmt.Errorf("%w: %s after printing %q", ErrStopped, what, strings.Join(kept[max(0, len(kept)-4):], " | "))
}
