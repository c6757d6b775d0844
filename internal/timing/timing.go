// Package timing adds up where a request's time goes, for the header Server-Timing.
package timing

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Part is something that a request waits for. What no part covers is our own work.
type Part string

// The parts. Frozen overlaps the others: it is how long a sandbox was stopped for a snapshot or a fork.
const (
	VMM    Part = "vmm"
	Guest  Part = "guest"
	Fsync  Part = "fsync"
	Frozen Part = "frozen"
)

// Header is the response header that carries a Timings.
const Header = "Server-Timing"

// Timings is the times of one request.
type Timings struct {
	mu    sync.Mutex
	parts map[Part]time.Duration
}

type key struct{}

// With returns a context whose measurements go to a new timings.
func With(ctx context.Context) (context.Context, *Timings) {
	s := &Timings{parts: map[Part]time.Duration{}}
	return context.WithValue(ctx, key{}, s), s
}

// Add counts a time that was measured elsewhere.
func Add(ctx context.Context, part Part, d time.Duration) {
	if s, ok := ctx.Value(key{}).(*Timings); ok {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.parts[part] += d
	}
}

// Begin counts the time until its result is called.
func Begin(ctx context.Context, part Part) (end func()) {
	began := time.Now()
	return func() { Add(ctx, part, time.Since(began)) }
}

// Of counts the time that a call takes.
func Of(ctx context.Context, part Part, call func() error) error {
	defer Begin(ctx, part)()
	return call()
}

// AddTo adds the times of a finished timings to the timings of ctx.
func (s *Timings) AddTo(ctx context.Context) {
	for part, d := range s.parts {
		Add(ctx, part, d)
	}
}

func (s *Timings) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var fields []string
	for _, part := range []Part{VMM, Guest, Fsync, Frozen} {
		if d, ok := s.parts[part]; ok {
			fields = append(fields, fmt.Sprintf("%s;dur=%.3f", part, d.Seconds()*1000))
		}
	}
	return strings.Join(fields, ", ")
}

// Parse reads what String has written.
func Parse(header string) map[Part]time.Duration {
	parts := map[Part]time.Duration{}
	for field := range strings.SplitSeq(header, ", ") {
		name, text, _ := strings.Cut(field, ";dur=")
		if ms, err := strconv.ParseFloat(text, 64); err == nil {
			parts[Part(name)] = time.Duration(ms * float64(time.Millisecond))
		}
	}
	return parts
}
