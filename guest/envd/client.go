package envd

import (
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
	start  *connect.Client[StartRequest, EventResponse]
	header http.Header
}

// NewClient returns a client that adds header to each request to baseURL.
func NewClient(httpClient *http.Client, baseURL string, header http.Header) *Client {
	return &Client{header: header, start: connect.NewClient[StartRequest, EventResponse](
		httpClient, baseURL+ProcessStart, connect.WithCodec(jsonCodec("json")), connect.WithReadMaxBytes(MaxMessage),
	)}
}

// Run runs a command without input, as user or else the sandbox's default, and waits for its end.
func (c *Client) Run(ctx context.Context, command Command, user string, stdout, stderr io.Writer) (End, error) {
	req := connect.NewRequest(&StartRequest{Process: command, Stdin: new(false)})
	maps.Copy(req.Header(), c.header)
	if user != "" {
		req.Header().Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":")))
	}
	stream, err := c.start.CallServerStream(ctx, req)
	if err != nil {
		return End{}, err
	}
	defer stream.Close()
	for stream.Receive() {
		switch event := stream.Msg().Event; {
		case event.End != nil:
			return *event.End, nil
		case event.Data != nil:
			_, outErr := stdout.Write(event.Data.Stdout)
			_, errErr := stderr.Write(event.Data.Stderr)
			if err := errors.Join(outErr, errErr); err != nil {
				return End{}, err
			}
		}
	}
	if err := stream.Err(); err != nil {
		return End{}, err
	}
	return End{}, errors.New("the command's stream ended without a result")
}

// IsRefusal reports whether Run failed because the guest could not start that command.
func IsRefusal(err error) bool { return connect.CodeOf(err) == connect.CodeInvalidArgument }
