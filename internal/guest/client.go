package guest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"agentenv/internal/guest/envd"
)

const (
	// maxReply bounds what is read from a guest, which is untrusted.
	maxReply    = 4 << 10
	maxActivity = 2 << 20
	// clockSlack is how stale the time may get on its way to the guest before it is sent again.
	clockSlack = 250 * time.Millisecond
)

// Dialer connects to a TCP port of one guest.
type Dialer func(ctx context.Context, port int) (net.Conn, error)

// Client talks to one VM's agent.
type Client struct {
	control, envd *http.Client
	dial          Dialer
}

// NewClient returns a client whose connections last until the dialer's owner closes them.
func NewClient(dial Dialer) *Client {
	to := func(port int) *http.Client {
		return &http.Client{
			Transport: &http.Transport{
				DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, port) },
				DisableCompression:     true,
				MaxResponseHeaderBytes: maxReply,
			},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		}
	}
	return &Client{control: to(ControlPort), envd: to(EnvdPort), dial: dial}
}

func (c *Client) call(ctx context.Context, path string, in any) error {
	return c.query(ctx, path, in, nil)
}

// query decodes the answer into out, unless that is nil.
func (c *Client) query(ctx context.Context, path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	return c.send(ctx, path, bytes.NewReader(body), out)
}

func (c *Client) send(ctx context.Context, path string, body io.Reader, out any) error {
	resp, err := c.open(ctx, path, body)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if out == nil || resp.StatusCode == http.StatusNoContent {
		return nil
	}
	return json.NewDecoder(io.LimitReader(resp.Body, maxActivity)).Decode(out)
}

// open returns an answer that is a success, whose body the caller must close.
func (c *Client) open(ctx context.Context, path string, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://guest"+path, body)
	if err != nil {
		return nil, err
	}
	resp, err := c.control.Do(req)
	if err != nil {
		return nil, fmt.Errorf("the guest does not answer: %w", err)
	}
	if resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusNoContent {
		return resp, nil
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(resp.Body, maxReply))
	return nil, refusal{resp.StatusCode, fmt.Sprintf("the guest refused %s: %q", req.URL.Path, bytes.TrimSpace(text))}
}

// Close drops the connections that are not in use.
func (c *Client) Close() {
	c.control.CloseIdleConnections()
	c.envd.CloseIdleConnections()
}

type refusal struct {
	status  int
	message string
}

func (r refusal) Error() string { return r.message }

// Wake gives a restored or booted guest the time, entropy of its own and the rest of wake.
func (c *Client) Wake(ctx context.Context, wake Wake) error {
	sent := time.Now()
	wake.UnixNano = sent.UnixNano()
	wake.Entropy = make([]byte, 64)
	_, _ = rand.Read(wake.Entropy) // never fails
	return c.withClock(ctx, sent, CallWake, wake)
}

// withClock makes a call that carries the time. If the call was slow, that time was stale on arrival, and the clock is set again.
func (c *Client) withClock(ctx context.Context, sent time.Time, path string, in any) error {
	if err := c.call(ctx, path, in); err != nil || time.Since(sent) <= clockSlack {
		return err
	}
	return c.SetClock(ctx)
}

// SetClock gives the guest the time.
func (c *Client) SetClock(ctx context.Context) error {
	return c.call(ctx, CallClock, time.Now().UnixNano())
}

// Mount makes the image and the writable drive the guest's root.
func (c *Client) Mount(ctx context.Context, m Mount) error { return c.call(ctx, CallMount, m) }

// Freeze stops the user's processes, so that none runs in a restored copy before its Wake.
// The agent of the first release reports nothing.
func (c *Client) Freeze(ctx context.Context, token string) (report Frozen, err error) {
	err = c.query(ctx, CallFreeze, Freeze{Token: token, Report: true}, &report)
	return report, err
}

// Thaw undoes any Freeze in a guest that goes on after a capture.
func (c *Client) Thaw(ctx context.Context, token string) error {
	sent := time.Now()
	return c.withClock(ctx, sent, CallThaw, Freeze{Token: token, UnixNano: sent.UnixNano()})
}

// Flush writes the guest's cache out to its disk.
func (c *Client) Flush(ctx context.Context) error { return c.call(ctx, CallFlush, struct{}{}) }

// Activity returns the guest's own account of its metrics or commands.
func (c *Client) Activity(ctx context.Context, q ActivityQuery) (a Activity, err error) {
	err = c.query(ctx, CallActivity, q, &a)
	a.Samples = a.Samples[:min(len(a.Samples), MaxSamples)]
	a.Log = a.Log[:min(len(a.Log), MaxLogLines)]
	return a, err
}

// Prepare makes an account and a folder.
func (c *Client) Prepare(ctx context.Context, p Prepare) (done Prepared, err error) {
	err = c.query(ctx, CallPrepare, p, &done)
	return done, err
}

// Copy unpacks a tar, which may be gzipped.
func (c *Client) Copy(ctx context.Context, spec Copy, archive io.Reader) error {
	text, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return c.send(ctx, CallCopy+"?spec="+url.QueryEscape(string(text)), archive, nil)
}

// Processes returns a client of the guest's process service.
func (c *Client) Processes() *envd.Client { return envd.NewClient(c.envd, "http://guest", nil) }
