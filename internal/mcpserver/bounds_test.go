package mcpserver

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestEnds(t *testing.T) {
	for written, want := range map[string]string{
		"":                         "",
		"12345678":                 "12345678",
		"123456789":                "1234" + gap(1) + "6789",
		"€€€€€":                    "€" + gap(9) + "€",
		"a\x00\xff\n":              "a??\n",
		strings.Repeat("ab", 5000): "abab" + gap(9992) + "abab",
	} {
		for _, size := range []int{1, 3, 100} {
			e := ends{size: 8}
			for chunk := range slices.Chunk([]byte(written), size) {
				_, _ = e.Write(chunk)
			}
			if got := e.text(8); got != want || len(e.head)+len(e.tail) > 16 {
				t.Errorf("%.20q in chunks of %d: got %q from %d bytes, want %q", written, size, got, len(e.head)+len(e.tail), want)
			}
		}
	}
}

func TestBadOptionsAreRefused(t *testing.T) {
	for flag, o := range map[string]Options{
		"--keep":       {Keep: "a%41", Idle: time.Minute, MaxOutput: minOutput},
		"--idle":       {MaxOutput: minOutput},
		"--max-output": {Idle: time.Minute, MaxOutput: minOutput - 1},
	} {
		if err := Serve(t.Context(), nil, nil, o); err == nil || !strings.Contains(err.Error(), flag) {
			t.Errorf("%+v: got %v", o, err)
		}
	}
}
