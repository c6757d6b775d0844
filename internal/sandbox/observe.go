package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"agentenv/internal/admission"

	"github.com/prometheus/client_golang/prometheus"
)

// Operations times the lifecycle's operations, whoever began them.
var Operations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
	Name: "agentenv_operation_duration_seconds", Help: "Time that operations on sandboxes took, by outcome.",
	Buckets: []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60},
}, []string{"operation", "outcome"})

// refusedSize marks an error of StartOptions.Resize, which is the caller's fault and not the server's.
type refusedSize struct{ error }

func (r refusedSize) Unwrap() error { return r.error }

// observe is deferred by an operation, with the address of its result.
func observe(operation, id string, began time.Time, result *error) {
	_, wrongState := errors.AsType[*StateError](*result)
	_, wrongSize := errors.AsType[refusedSize](*result)
	outcome := "failed"
	switch err := *result; {
	case err == nil:
		outcome = "ok"
	case errors.Is(err, admission.ErrFull), errors.Is(err, admission.ErrQuota):
		outcome = "full"
	case wrongState, wrongSize, errors.Is(err, ErrNotFound), errors.Is(err, context.Canceled):
		outcome = "refused"
	case id != "":
		slog.Warn(operation+" failed", "sandbox_id", id, "error", err)
	}
	Operations.WithLabelValues(operation, outcome).Observe(time.Since(began).Seconds())
}
