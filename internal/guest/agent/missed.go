package agent

import (
	"context"
	"fmt"
	"slices"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

const (
	// maxMissed is how much of the end of its output a command keeps for a client that reconnects.
	maxMissed = 256 << 10
	// The commands that have ended keep their results and output within these limits, for clients and for the host's history.
	maxResults, maxResultBytes = 256, 8 << 20
)

// takeMissedLocked returns the output that no client has been given, with a note where some of it is gone.
func (p *process) takeMissedLocked() (missed []envd.Output) {
	stream := envd.Stderr
	if p.terminal != nil {
		stream = envd.PTY
	}
	for _, c := range append(p.output.From(p.delivered), envd.Chunk{Offset: p.output.Total}) {
		if gap := c.Offset - p.delivered; gap > 0 {
			missed = append(missed, envd.Chunk{Stream: stream, Data: fmt.Appendf(nil, "\n[agentenv: %d bytes of output were dropped here]\n", gap)}.Output())
		}
		if p.delivered = c.End(); len(c.Data) > 0 {
			missed = append(missed, c.Output())
		}
	}
	return missed
}

func (p *process) keptBytes() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Size()
}

// keepResult adds a command that has ended, and makes room by forgetting others: first those whose result a client has had.
func (t *processTable) keepResult(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.results = append(t.results, p)
	size := 0
	for _, kept := range t.results {
		size += kept.keptBytes()
	}
	for len(t.results) > maxResults || size > maxResultBytes {
		at := max(0, slices.IndexFunc(t.results, func(p *process) bool { return p.reported.Load() }))
		oldest := t.results[at]
		size -= oldest.keptBytes()
		t.results = slices.Delete(t.results, at, at+1)
		oldest.mu.Lock()
		oldest.output.Drop()
		oldest.mu.Unlock()
		if time.Since(oldest.endedAt) >= resultLife {
			t.forgetLocked(oldest)
		}
	}
}

// expire forgets a command resultLife after its end, unless nobody has had its result and there is room for that.
func (t *processTable) expire(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.reported.Load() || !slices.Contains(t.results, p) {
		t.forgetLocked(p)
	}
}

func (t *processTable) forgetLocked(p *process) {
	t.results = slices.DeleteFunc(t.results, func(other *process) bool { return other == p })
	if t.byPID[p.info.PID] == p {
		delete(t.byPID, p.info.PID)
	}
}

func (t *processTable) progress(_ context.Context, q guest.ProgressQuery) (*map[string]guest.Progress, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	known := map[string]guest.Progress{}
	for _, p := range t.byPID {
		if offset, asked := q[p.recordID]; asked {
			known[p.recordID] = p.progress(offset)
		}
	}
	return &known, nil
}

func (p *process) progress(offset int64) (progress guest.Progress) {
	if closed(p.ended) { // before the output is read, or some of that could be missing from a finished record
		progress.End, progress.EndedAt = &p.end, p.endedAt
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	wanted := envd.Excerpt{Head: guest.KeptOutput, Tail: guest.KeptOutput}
	for _, c := range p.output.From(offset) {
		wanted.Add(c)
	}
	progress.Output, progress.Total = wanted.From(0), p.output.Total
	return progress
}
