package daemon

import (
	"context"
	"log/slog"
	"syscall"
	"time"

	"agentenv/vmunit"
)

const (
	helperStartLimit = 5 * time.Minute
	helperStopLimit  = 10 * time.Second
)

// helper is a service that the server keeps running.
type helper struct {
	supervisor vmunit.Supervisor
	service    vmunit.Service
	process    *vmunit.Process
}

func (h *helper) ensure(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, helperStartLimit)
	defer cancel()
	process, err := vmunit.EnsureService(ctx, h.supervisor, h.service)
	if err == nil {
		h.process = process
	}
	return err
}

// keep starts the service again whenever it ends, after calling died, until ctx ends.
func (h *helper) keep(ctx context.Context, died func()) {
	for {
		select {
		case <-h.process.Exited():
		case <-ctx.Done():
			return
		}
		slog.Error("a service has ended; starting it again", "service", h.service.Name)
		died()
		for delay := 100 * time.Millisecond; ; delay = min(2*delay, 30*time.Second) {
			select {
			case <-time.After(delay):
			case <-ctx.Done():
				return
			}
			err := h.ensure(ctx)
			if err == nil {
				break
			}
			slog.Error("cannot start a service", "error", err)
		}
	}
}

func (h *helper) stop() {
	h.process.Signal(syscall.SIGTERM)
	select {
	case <-h.process.Exited():
	case <-time.After(helperStopLimit):
		h.process.Signal(syscall.SIGKILL)
	}
}
