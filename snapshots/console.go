package snapshots

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// A VMM's output includes the guest's console, and so has no natural bound.
const (
	keptLines   = 200
	maxLineSize = 500
	// A burst has room for a kernel's panic. All VMs together stay below journald's limit, past which it would drop our own lines too.
	linesPerSecond, lineBurst       = 5, 200
	allLinesPerSecond, allLineBurst = 200, 2000
)

// Line is one line of a VMM's output.
type Line struct {
	Time time.Time `json:"time"`
	Text string    `json:"text"`
}

// console keeps the end of a VMM's output, and passes a limited part of it on to the log.
type console struct {
	own, shared *rate.Limiter
	// onHalt, if set, is called for each haltLine.
	onHalt func()

	mu      sync.Mutex
	sandbox string // empty if the VM is not a sandbox's, and its output is then not logged
	partial []byte
	began   time.Time // when partial got its first byte
	lines   []Line
	dropped int
}

func newConsole(shared *rate.Limiter) *console {
	return &console{own: rate.NewLimiter(linesPerSecond, lineBurst), shared: shared}
}

func (c *console) label(sandbox string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sandbox = sandbox
}

func (c *console) file() *file {
	return &file{size: func() int64 { return 0 }, write: func(p []byte, _ int64) error { c.write(p); return nil }}
}

func (c *console) write(p []byte) {
	sandbox, passed := c.add(p)
	for _, text := range passed { // without the lock, since the log may block
		slog.Info("console: "+text, "sandbox_id", sandbox)
	}
}

// logFailure writes err, unless it is nil, to the sandbox's log, since the guest sees only an I/O error. It returns err.
func (c *console) logFailure(what string, err error) error {
	if err != nil {
		c.write(fmt.Appendf(nil, "\nagentenv: %s failed: %v\n", what, err))
	}
	return err
}

// printable keeps a guest from steering the terminal of whoever reads its output.
func printable(line []byte) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' && r != '\t' || r >= 0x7f && r < 0xa0 {
			return -1
		}
		return r
	}, string(line))
}

// add returns the lines that p completes and that may be logged.
func (c *console) add(p []byte) (sandbox string, passed []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for piece := range bytes.Lines(p) {
		if len(c.partial) == 0 {
			c.began = time.Now().UTC()
		}
		c.partial = append(c.partial, piece[:min(len(piece), maxLineSize-len(c.partial))]...)
		if piece[len(piece)-1] != '\n' {
			break
		}
		text := printable(c.partial)
		c.partial = c.partial[:0]
		if text == "" {
			continue
		}
		if c.onHalt != nil && haltLine.MatchString(text) {
			c.onHalt()
		}
		c.lines = append(c.lines[max(0, len(c.lines)+1-keptLines):], Line{c.began, text})
		if c.sandbox == "" || !c.own.Allow() || !c.shared.Allow() {
			c.dropped++
			continue
		}
		if c.dropped > 0 {
			text = fmt.Sprintf("(%d lines left out) %s", c.dropped, text)
			c.dropped = 0
		}
		passed = append(passed, text)
	}
	return c.sandbox, passed
}

// tail returns the kept lines, and the unfinished one if there is one.
func (c *console) tail() []Line {
	c.mu.Lock()
	defer c.mu.Unlock()
	lines := slices.Clone(c.lines)
	if text := printable(c.partial); text != "" {
		lines = append(lines, Line{c.began, text})
	}
	return lines
}
