package guest

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"
	"time"

	"agentenv/internal/guest/envd"
)

// FuzzAnswers gives the host's side whatever a hostile guest might send.
func FuzzAnswers(f *testing.F) {
	f.Add([]byte("HTTP/1.1 200 OK\r\n\r\n" + `{"samples":[{"cpuCount":1}],"log":[{"message":"a"}]}`))
	f.Add([]byte("HTTP/1.1 200 OK\r\nContent-Type: application/connect+json\r\n\r\n\x00\x00\x00\x00\x14" + `{"event":{"end":{}}}`))
	f.Add([]byte(TunnelOpen))
	f.Fuzz(func(t *testing.T, answer []byte) {
		dial := func(context.Context, int) (net.Conn, error) {
			host, guest := net.Pipe()
			go func() {
				defer guest.Close()
				_, _ = guest.Read(make([]byte, 1))
				go func() { _, _ = io.Copy(io.Discard, guest) }()
				_, _ = guest.Write(answer)
			}()
			return host, nil
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		c := NewClient(dial)
		if a, _ := c.Activity(ctx, ActivityQuery{}); len(a.Samples) > MaxSamples || len(a.Log) > MaxLogLines {
			t.Fatal("too much was kept")
		}
		_, _ = c.Processes().Run(ctx, envd.Command{}, "", io.Discard, io.Discard)
		conn, err := DialLoopback(ctx, dial, 1)
		if err == nil {
			_ = conn.Close()
		}
		if ctx.Err() != nil || (err == nil) != bytes.HasPrefix(answer, []byte(TunnelOpen)) {
			t.Fatalf("a call has hung, or the tunnel gave %v", err)
		}
	})
}
