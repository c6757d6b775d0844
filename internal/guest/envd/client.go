package envd

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"io"
	"maps"
	"net/http"

	"connectrpc.com/connect"
)

// Client runs commands in a sandbox.
type Client struct {
	http    *http.Client
	baseURL string
	header  http.Header
}

// NewClient returns a client that adds header to each request to baseURL.
func NewClient(httpClient *http.Client, baseURL string, header http.Header) *Client {
	return &Client{httpClient, baseURL, header}
}

func prepare[In, Out any](c *Client, procedure string, in *In) (*connect.Client[In, Out], *connect.Request[In]) {
	req := connect.NewRequest(in)
	maps.Copy(req.Header(), c.header)
	return connect.NewClient[In, Out](c.http, c.baseURL+procedure, connect.WithCodec(jsonCodec("json")), connect.WithReadMaxBytes(MaxMessage)), req
}

// Call makes one of the calls on a running process.
func (c *Client) Call(ctx context.Context, procedure string, in ProcessRequest) error {
	client, req := prepare[ProcessRequest, Empty](c, procedure, &in)
	_, err := client.CallUnary(ctx, req)
	return err
}

// Session is a command and where its output goes.
type Session struct {
	StartRequest
	// User is empty for the sandbox's default.
	User string
	// Stdout also gets a terminal's output.
	Stdout, Stderr io.Writer
	// Started, if set, is called once the process exists.
	Started func(Selector)
}

// Run runs a command without input, as user or else the sandbox's default, and waits for its end.
func (c *Client) Run(ctx context.Context, command Command, user string, stdout, stderr io.Writer) (End, error) {
	return c.RunSession(ctx, Session{StartRequest: StartRequest{Process: command, Stdin: new(false)}, User: user, Stdout: stdout, Stderr: stderr})
}

// RunSession starts a session and waits for its end.
func (c *Client) RunSession(ctx context.Context, s Session) (End, error) {
	client, req := prepare[StartRequest, EventResponse](c, ProcessStart, &s.StartRequest)
	if s.User != "" {
		req.Header().Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(s.User+":")))
	}
	stream, err := client.CallServerStream(ctx, req)
	if err != nil {
		return End{}, err
	}
	defer stream.Close()
	for stream.Receive() {
		switch event := stream.Msg().Event; {
		case event.End != nil:
			return *event.End, nil
		case event.Start != nil && s.Started != nil:
			s.Started(*event.Start)
		case event.Data != nil:
			_, outErr := s.Stdout.Write(append(event.Data.Stdout, event.Data.PTY...))
			_, errErr := s.Stderr.Write(event.Data.Stderr)
			if err := errors.Join(outErr, errErr); err != nil {
				return End{}, err
			}
		}
	}
	return End{}, cmp.Or(stream.Err(), errNoResult)
}

var errNoResult = errors.New("the command's stream ended without a result")

// IsCutOff reports whether Run failed because its stream broke, and not because the agent has answered with an error.
func IsCutOff(err error) bool {
	_, ofStream := errors.AsType[*connect.Error](err)
	return errors.Is(err, errNoResult) || ofStream && !connect.IsWireError(err)
}

// IsRefusal reports whether Run failed because the guest could not start that command.
func IsRefusal(err error) bool { return connect.CodeOf(err) == connect.CodeInvalidArgument }

// IsInputClosed reports whether Call failed because the process has ended or has closed its input.
func IsInputClosed(err error) bool {
	return connect.CodeOf(err) == connect.CodeNotFound || connect.CodeOf(err) == connect.CodeFailedPrecondition
}
