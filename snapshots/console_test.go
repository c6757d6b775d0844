package snapshots

import (
	"strings"
	"testing"
	"unicode"

	"golang.org/x/time/rate"
)

func FuzzConsole(f *testing.F) {
	f.Add([]byte("a\x1b[2J\r\nb"), []byte("\xc2\x9b\n"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		c := newConsole(rate.NewLimiter(rate.Inf, 0))
		c.add(first)
		c.add(second)
		for _, line := range c.lines {
			// A byte that is not UTF-8 becomes three.
			if len(c.lines) > keptLines || len(line.Text) > 3*maxLineSize || strings.ContainsFunc(line.Text, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }) {
				t.Fatalf("%q was kept", line.Text)
			}
		}
	})
}
