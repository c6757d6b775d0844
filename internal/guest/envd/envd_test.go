package envd

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"connectrpc.com/connect"
)

func TestASignalIsReadByNameOrNumber(t *testing.T) {
	for text, want := range map[string]Signal{`"SIGNAL_SIGKILL"`: 9, `"SIGNAL_SIGTERM"`: 15, `"SIGNAL_UNSPECIFIED"`: 0, `2`: 2} {
		var got Signal
		if err := json.Unmarshal([]byte(text), &got); err != nil || got != want {
			t.Errorf("%s is %d, want %d: %v", text, got, want, err)
		}
	}
	for _, text := range []string{`""`, `"SIGKILL"`, `true`, `1.5`} {
		if err := json.Unmarshal([]byte(text), new(Signal)); err == nil {
			t.Errorf("%s was accepted", text)
		}
	}
}

// clientOfScript returns a client of a server that answers each start with events, and then with failure.
func clientOfScript(t *testing.T, failure error, events ...Event) *Client {
	start := func(_ context.Context, req *connect.Request[StartRequest], stream *connect.ServerStream[EventResponse]) error {
		user, _, _ := (&http.Request{Header: req.Header()}).BasicAuth()
		if user != "me" || req.Header().Get("X-Token") != "secret" || req.Msg.Stdin == nil || *req.Msg.Stdin {
			t.Errorf("the request is %+v, with %v", req.Msg, req.Header())
		}
		for _, event := range events {
			if err := stream.Send(&EventResponse{event}); err != nil {
				return err
			}
		}
		return failure
	}
	server := httptest.NewServer(connect.NewServerStreamHandler(ProcessStart, start, HandlerOptions()))
	t.Cleanup(server.Close)
	return NewClient(server.Client(), server.URL, http.Header{"X-Token": {"secret"}})
}

func TestRunSortsTheOutputAndReturnsTheEnd(t *testing.T) {
	client := clientOfScript(t, nil,
		Event{Start: &Selector{PID: 1}}, Event{Data: &Output{Stdout: []byte("out ")}}, Event{Keepalive: &Empty{}},
		Event{Data: &Output{Stderr: []byte("err")}}, Event{Data: &Output{PTY: []byte("terminal")}}, Event{End: &End{ExitCode: 3}})
	var stdout, stderr strings.Builder
	end, err := client.Run(t.Context(), Command{}, "me", &stdout, &stderr)
	if err != nil || end.ExitCode != 3 || stdout.String() != "out terminal" || stderr.String() != "err" {
		t.Errorf("got %q, %q, %+v, %v", stdout.String(), stderr.String(), end, err)
	}
}

func TestAStreamWithoutAnEndIsAnError(t *testing.T) {
	_, err := clientOfScript(t, nil, Event{Start: &Selector{PID: 1}}).Run(t.Context(), Command{}, "me", io.Discard, io.Discard)
	if err == nil || IsRefusal(err) {
		t.Errorf("a stream that just ends gave %v", err)
	}
	refusal := connect.NewError(connect.CodeInvalidArgument, errors.New("no such program"))
	if _, err = clientOfScript(t, refusal).Run(t.Context(), Command{}, "me", io.Discard, io.Discard); !IsRefusal(err) {
		t.Errorf("a refusal gave %v", err)
	}
}
