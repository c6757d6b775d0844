//go:build faults

// Package fault names the steps at which a test can make an operation fail or its process die. This is the build that has them.
package fault

import (
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"os"
	"slices"
	"sync/atomic"
	"syscall"

	"agentenv/internal/localrpc"
)

// Point is one step.
type Point struct{ name string }

// injection arms a point for the next Times times that it is reached. The zero value disarms.
type injection struct {
	Point string `json:"point"`
	Kill  bool   `json:"kill"`
	Times int64  `json:"times"`
}

var (
	points = map[string]bool{}
	armed  atomic.Pointer[injection]
	left   atomic.Int64
)

// New declares a point.
func New(name string) Point {
	points[name] = true
	return Point{name}
}

// Reach returns an I/O error, or kills this process, if the point is armed.
func (p Point) Reach() error {
	o := armed.Load()
	if o == nil || p.name == "" || o.Point != p.name || left.Add(-1) < 0 {
		return nil
	}
	slog.Warn("fault injected", "point", p.name)
	if o.Kill {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
	return fmt.Errorf("injected at %s: %w", p.name, syscall.EIO)
}

// Serve adds the call that lists and arms the points.
func Serve(mux *http.ServeMux) {
	localrpc.Query(mux, "/v1/fault", func(o injection) ([]string, error) {
		left.Store(o.Times)
		armed.Store(&o)
		return slices.Sorted(maps.Keys(points)), nil
	})
}
