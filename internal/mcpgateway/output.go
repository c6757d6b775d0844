package mcpgateway

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
)

const (
	// Values that are shorter, such as "true", are not credentials, and hiding them would garble the log.
	minSecretBytes = 6
	maxLogLine     = 8 << 10
	tailLines      = 20
)

// output logs what a server prints, without the values of its variables, and keeps the end to explain a failure.
type output struct {
	name string
	log  io.Writer
	hide *strings.Replacer

	mu      sync.Mutex
	partial []byte
	tail    []string
}

func newOutput(s spec, log io.Writer) *output {
	var secrets, pairs []string
	for _, value := range s.Env {
		secrets = append(secrets, strings.FieldsFunc(value, func(r rune) bool { return r == '\n' || r == '\r' })...)
	}
	// The longest first, since one may begin with another.
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	for _, secret := range secrets {
		if len(secret) >= minSecretBytes {
			pairs = append(pairs, secret, "[hidden]")
		}
	}
	return &output{name: s.Name, log: log, hide: strings.NewReplacer(pairs...)}
}

// Write takes text in any pieces, and acts on whole lines so that it sees each secret whole.
func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for piece := range bytes.Lines(p) {
		o.partial = append(o.partial, piece[:min(len(piece), maxLogLine+1-len(o.partial))]...)
		if piece[len(piece)-1] == '\n' {
			o.endLine()
		}
	}
	return len(p), nil
}

func (o *output) endLine() {
	line := o.hide.Replace(strings.TrimSpace(string(o.partial)))
	if len(o.partial) > maxLogLine {
		line = fmt.Sprintf("[a line of more than %d KiB]", maxLogLine>>10)
	}
	o.partial = o.partial[:0]
	if line != "" {
		o.tail = append(o.tail[max(0, len(o.tail)+1-tailLines):], line)
		fmt.Fprintf(o.log, "%s: %s\n", o.name, line)
	}
}

// say logs the gateway's own remark about the server.
func (o *output) say(format string, args ...any) {
	fmt.Fprintf(o.log, "%s %s\n", o.name, o.hide.Replace(fmt.Sprintf(format, args...)))
}

// takeTail returns the last lines, indented to follow a message, and forgets them.
func (o *output) takeTail() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.endLine()
	tail := strings.Join(slices.Insert(o.tail, 0, ""), "\n  ")
	o.tail = nil
	return tail
}
