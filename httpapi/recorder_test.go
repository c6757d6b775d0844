package httpapi

import (
	"bytes"
	"encoding/binary"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/history"
	"agentenv/internal/ids"
	"agentenv/internal/sandbox"
)

func envelopes(messages ...string) (stream []byte) {
	for _, m := range messages {
		stream = append(binary.BigEndian.AppendUint32(append(stream, 0), uint32(len(m))), m...)
	}
	return stream
}

// BenchmarkRecordACommand has all that the host does for the history of a short command.
func BenchmarkRecordACommand(b *testing.B) {
	store := history.New(history.Config{Dir: b.TempDir(), MaxBytes: 1 << 40})
	start := envelopes(`{"process":{"cmd":"/bin/bash","args":["-l","-c","echo hello"]}}`)
	events := envelopes(`{"event":{"start":{"pid":7}}}`, `{"event":{"data":{"stdout":"aGVsbG8K"}}}`, `{"event":{"end":{"exited":true,"status":"exit status 0"}}}`)
	var s sandbox.Sandbox
	for n := 0; b.Loop(); n++ {
		if n%100 == 0 { // a full history would cost nothing
			s.ID = ids.New()
		}
		r := httptest.NewRequestWithContext(b.Context(), http.MethodPost, envd.ProcessStart, bytes.NewReader(start))
		recording, resp := record(store, s, r, guest.EnvdPort), &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(bytes.NewReader(events))}
		recording.watch(resp)
		_, _ = io.Copy(io.Discard, resp.Body)
		recording.close()
	}
	files, err := store.Read(history.Part{Sandbox: s.ID}, true)
	if entries := history.Fold([]history.Piece{{Content: files[0]}}); err != nil || len(entries) == 0 || entries[0].End == nil || entries[0].Total != 6 {
		b.Fatalf("the command was not recorded: %v", err)
	}
}
