package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"agentenv/internal/cluster/mirror"
	"agentenv/internal/localrpc"
	"agentenv/internal/pipe"
)

// Version 1 of the calls between nodes.
const (
	CallAnswer = "/cluster/v1/answer"
	CallCreate = "/cluster/v1/create"
	CallChild  = "/cluster/v1/child"
	CallKill   = "/cluster/v1/kill"
	CallResume = "/cluster/v1/resume"
	CallDrain  = "/cluster/v1/drain"
	// CallVolume takes a volume's ID, and then carries a guest's NFS.
	CallVolume      = "/cluster/v1/volume"
	CallVolumeUsage = "/cluster/v1/volume-usage"
	CallEnding      = "/cluster/v1/ending"
	// These two take a team.
	CallEndings = "/cluster/v1/endings"
	CallJobs    = "/cluster/v1/jobs"
	// CallHistory asks for a node's files of a history.
	CallHistory = "/cluster/v1/history"
	// These two take a sandbox's ID. CallFiles then carries calls to an agent that can read its files.
	CallImage = "/cluster/v1/image"
	CallFiles = "/cluster/v1/files"
)

// NodeHeader has the ID of the node that a call is for, since another can have taken its address.
const NodeHeader = "Agentenv-Node"

// avoidTime is how long a node that could not be reached is passed over.
const avoidTime = 3 * time.Second

// ErrUnreached means that a request has not been sent, and so can be sent again.
var ErrUnreached = localrpc.Outage("no connection")

// Peer is a node as the target of a request.
type Peer struct {
	ID, Name, Address string
	Self              bool
	// life ends when the node is lost. It is nil if that is not watched.
	life context.Context
}

// While returns a context that also ends when the node is lost.
func (p Peer) While(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	if p.life == nil {
		return ctx, cancel
	}
	stop := context.AfterFunc(p.life, cancel)
	return context.WithValue(ctx, lifeKey{}, p.life), func() { stop(); cancel() }
}

// Refusal is another node's answer to a call, in the shape of the API's errors.
type Refusal struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	Reason  string `json:"error_code,omitempty"`
}

func (r *Refusal) Error() string { return r.Message }

// Client calls other nodes.
type Client struct {
	// Transport speaks HTTP/1.1, so that one stream that stalls holds up no other, and WebSockets pass.
	Transport *http.Transport

	mu          sync.Mutex
	unreachedAt map[string]time.Time // by node
}

// NewClient takes a function that returns secure connections.
func NewClient(dial func(ctx context.Context, address string) (net.Conn, error)) *Client {
	return &Client{unreachedAt: map[string]time.Time{}, Transport: &http.Transport{
		MaxIdleConnsPerHost: 64, IdleConnTimeout: 90 * time.Second, DisableCompression: true,
		DialTLSContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, mirror.CallLimit)
			defer cancel()
			conn, err := dial(ctx, address)
			if err != nil {
				return nil, fmt.Errorf("%w: %v", ErrUnreached, err) //nolint:errorlint // a refused connection must not pass for a refusal by a guest
			}
			return conn, nil
		},
	}}
}

// Unreached returns the nodes that could not be reached lately.
func (c *Client) Unreached() (ids []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.unreachedAt, func(_ string, at time.Time) bool { return time.Since(at) >= avoidTime })
	return slices.Collect(maps.Keys(c.unreachedAt))
}

// Failed explains a request to a node that has had no answer.
func (c *Client) Failed(p Peer, err error) error {
	if !errors.Is(err, ErrUnreached) {
		return localrpc.Outage("the node %s has not answered, and may have acted: %v", cmp.Or(p.Name, p.Address), err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unreachedAt[p.ID] = time.Now()
	return fmt.Errorf("the node %s cannot be reached: %w", cmp.Or(p.Name, p.Address), err)
}

// Call makes one of the calls between nodes. out may be nil.
func (c *Client) Call(ctx context.Context, p Peer, path string, in, out any) error {
	ctx, cancel := p.While(ctx)
	defer cancel()
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+p.Address+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set(NodeHeader, p.ID)
	resp, err := c.Transport.RoundTrip(req)
	if err != nil {
		return c.Failed(p, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		refusal := &Refusal{Code: resp.StatusCode, Message: "the node " + p.Name + " answered " + resp.Status}
		_ = json.NewDecoder(resp.Body).Decode(refusal)
		return refusal
	}
	if out == nil {
		out = new(any)
	}
	if err := json.NewDecoder(resp.Body).Decode(out); err != nil {
		return c.Failed(p, err)
	}
	return nil
}

// Upgrade makes a call after which the connection carries raw bytes. It is cut when the node is lost.
func (c *Client) Upgrade(ctx context.Context, p Peer, path string, in any) (net.Conn, error) {
	ctx, cancel := p.While(ctx)
	defer cancel()
	conn, err := c.Transport.DialTLSContext(ctx, "tcp", p.Address)
	if err == nil {
		err = pipe.Upgrade(ctx, conn, path, http.Header{NodeHeader: {p.ID}}, in)
	}
	if err != nil {
		return nil, c.Failed(p, err)
	}
	if p.life == nil {
		return conn, nil
	}
	return watchedConn{conn, pipe.AbortWith(p.life, conn)}, nil
}

// watchedConn stops watching its node once it is closed.
type watchedConn struct {
	net.Conn
	stop func() bool
}

func (c watchedConn) Close() error {
	c.stop()
	return c.Conn.Close()
}
