// Package localrpc carries JSON calls between agentenv's own processes over Unix sockets.
// Every path starts with a protocol version, since the store outlives upgrades of its callers.
package localrpc

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"syscall"
	"time"
)

// ErrUnavailable means that the peer is not running, or went away during the call.
var ErrUnavailable = errors.New("service unavailable")

// ErrUnreachable means that the peer works, but could not reach something that it needs.
var ErrUnreachable = errors.New("unreachable")

// ErrOutage means that the bucket or etcd cannot be used for now.
var ErrOutage = errors.New("outage")

// ErrUnknownCall means that the peer is of a release that lacks the call.
var ErrUnknownCall = errors.New("it is of another release")

// ErrExists means that something is in the way of what was to be made.
var ErrExists = errors.New("exists")

// kinds are the errors that keep their identity across a call.
var kinds = map[string]error{
	"not_found":   fs.ErrNotExist,
	"exists":      ErrExists,
	"invalid":     fs.ErrInvalid,
	"no_space":    syscall.ENOSPC,
	"unreachable": ErrUnreachable,
	"outage":      ErrOutage,
}

type remoteError struct {
	Kind    string `json:"kind,omitempty"`
	Message string `json:"message"`
}

func (e *remoteError) Error() string { return e.Message }
func (e *remoteError) Unwrap() error { return kinds[e.Kind] }

// Invalid makes an error that blames the caller's input and matches fs.ErrInvalid.
func Invalid(format string, args ...any) error {
	return &remoteError{Kind: "invalid", Message: fmt.Sprintf(format, args...)}
}

// NotFound makes an error that matches fs.ErrNotExist.
func NotFound(format string, args ...any) error {
	return &remoteError{Kind: "not_found", Message: fmt.Sprintf(format, args...)}
}

// Exists makes an error that matches ErrExists.
func Exists(format string, args ...any) error {
	return &remoteError{Kind: "exists", Message: fmt.Sprintf(format, args...)}
}

// Unreachable makes an error that matches ErrUnreachable.
func Unreachable(format string, args ...any) error {
	return &remoteError{Kind: "unreachable", Message: fmt.Sprintf(format, args...)}
}

// Outage makes an error that matches ErrOutage.
func Outage(format string, args ...any) error {
	return &remoteError{Kind: "outage", Message: fmt.Sprintf(format, args...)}
}

// None is the input or output of a call that has none.
type None struct{}

// Handle serves fn at path.
func Handle[In, Out any](mux *http.ServeMux, path string, fn func(context.Context, In) (Out, error)) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		in, err := decode[In](r)
		if err != nil {
			Reply(w, nil, err)
			return
		}
		out, err := fn(r.Context(), in)
		Reply(w, out, err)
	})
}

func decode[In any](r *http.Request) (in In, err error) {
	if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
		return in, Invalid("decode %s: %v", r.URL.Path, err)
	}
	_, _ = io.Copy(io.Discard, r.Body) // net/http notices a caller that leaves only once the body has been read
	return in, nil
}

// Query is Handle for a function that finishes even if its caller leaves.
func Query[In, Out any](mux *http.ServeMux, path string, fn func(In) (Out, error)) {
	Handle(mux, path, func(_ context.Context, in In) (Out, error) { return fn(in) })
}

// Command is Query without a result.
func Command[In any](mux *http.ServeMux, path string, fn func(In) error) {
	Query(mux, path, func(in In) (None, error) { return None{}, fn(in) })
}

// Reply answers with out, or with err if there is one.
func Reply(w http.ResponseWriter, out any, err error) {
	if err != nil {
		e := &remoteError{Message: err.Error()}
		for kind, target := range kinds {
			if errors.Is(err, target) {
				e.Kind = kind
			}
		}
		w.WriteHeader(http.StatusInternalServerError)
		out = e
	}
	_ = json.NewEncoder(w).Encode(out) // a caller that left needs no answer
}

// Listen binds a socket that only its owner can use, in place of any that a dead process left.
func Listen(path string) (net.Listener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	l, err := new(net.ListenConfig).Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Serve answers calls until ctx ends.
func Serve(ctx context.Context, l net.Listener, h http.Handler) error {
	server := &http.Server{Handler: h, ReadHeaderTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// Dialer connects to a peer.
type Dialer = func(context.Context) (net.Conn, error)

func dialSocket(socket string) Dialer {
	return func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) }
}

// Transport sends every request to one Unix socket.
func Transport(socket string) *http.Transport { return transportOver(dialSocket(socket)) }

func transportOver(dial Dialer) *http.Transport {
	return &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		MaxIdleConnsPerHost: 16,
		DisableCompression:  true,
	}
}

// Client calls one peer.
type Client struct {
	peer string
	dial Dialer
	http *http.Client
}

// NewClient returns a client for the service that errors will call peer.
func NewClient(peer, socket string) *Client { return NewClientOver(peer, dialSocket(socket)) }

// NewClientOver is NewClient for a peer that is reached in another way.
func NewClientOver(peer string, dial Dialer) *Client {
	return &Client{peer: peer, dial: dial, http: &http.Client{Transport: transportOver(dial)}}
}

// Close drops the connections that are not in use.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Send posts body to path and returns the body of a successful answer.
func (c *Client) Send(ctx context.Context, path string, body io.Reader) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://local"+path, body)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, c.lost(ctx, err)
	}
	if resp.StatusCode == http.StatusOK {
		return resp.Body, nil
	}
	defer resp.Body.Close()
	return nil, c.refusal(req, resp)
}

// lost explains a call that got no answer.
func (c *Client) lost(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("call the %s: %w", c.peer, context.Cause(ctx))
	}
	if withURL, ok := errors.AsType[*url.Error](err); ok { // the URL is internal, and the error may reach a user
		err = withURL.Err
	}
	return fmt.Errorf("call the %s: %w: %v", c.peer, ErrUnavailable, err) //nolint:errorlint // a missing socket must not match fs.ErrNotExist
}

// refusal returns the error that an answer carries.
func (c *Client) refusal(req *http.Request, resp *http.Response) error {
	if resp.StatusCode == http.StatusNotFound {
		return fmt.Errorf("the running %s lacks %s, since %w: restart it", c.peer, req.URL.Path, ErrUnknownCall)
	}
	e := new(remoteError)
	if err := json.NewDecoder(resp.Body).Decode(e); err != nil {
		return fmt.Errorf("the %s answered %s", c.peer, resp.Status)
	}
	return e
}

// Call invokes the function that Handle serves at path.
func Call[Out any](ctx context.Context, c *Client, path string, in any) (out Out, err error) {
	data, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	return Upload[Out](ctx, c, path, bytes.NewReader(data))
}

// Upload is Call with a streamed input.
func Upload[Out any](ctx context.Context, c *Client, path string, in io.Reader) (out Out, err error) {
	body, err := c.Send(ctx, path, in)
	if err != nil {
		return out, err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	if err != nil {
		return out, fmt.Errorf("call the %s: %w: %w", c.peer, ErrUnavailable, err)
	}
	err = json.Unmarshal(data, &out)
	return out, err
}

// Do is Call for a function without a result.
func (c *Client) Do(ctx context.Context, path string, in any) error {
	_, err := Call[None](ctx, c, path, in)
	return err
}
