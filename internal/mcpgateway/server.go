package mcpgateway

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"agentenv/internal/pace"
)

const (
	// startLimit is for a server's pull or installation, together with its first answer.
	startLimit = 30 * time.Minute
	// restartPatience is how long a call waits for a server that has died.
	restartPatience = time.Minute
	firstDelay      = time.Second
	maxDelay        = 30 * time.Second
	// handshakeVersion is the last version of MCP that begins with initialize. Some servers die of any other first request.
	handshakeVersion = "2025-11-25"
)

// server keeps one MCP server running.
type server struct {
	*runner
	version string
	// offer is called with all that the server has, whenever that may have changed.
	offer func(*server, features)
	// tried is closed when the first start has succeeded or failed.
	tried   chan struct{}
	changed pace.Signal
	// watchers has a func(*mcp.ProgressNotificationParams) for the progress token of each open call.
	watchers sync.Map

	mu      sync.Mutex
	session *mcp.ClientSession
	// up is closed while there is a session.
	up     chan struct{}
	status serverStatus
}

type serverStatus struct {
	Name    string `json:"name"`
	Running bool   `json:"running"`
	Starts  int    `json:"starts"`
	// Failure is why it last ended, or did not start.
	Failure string `json:"failure,omitempty"`
}

// startError is set for a server that has failed and has never run.
func (s serverStatus) startError() error {
	if s.Starts > 0 || s.Failure == "" {
		return nil
	}
	return fmt.Errorf("server %q did not start: %s", s.Name, s.Failure)
}

func newServer(r *runner, version string, offer func(*server, features)) *server {
	return &server{
		runner: r, version: version, offer: offer, status: serverStatus{Name: r.Name},
		tried: make(chan struct{}), up: make(chan struct{}), changed: pace.NewSignal(),
	}
}

func (s *server) currentStatus() serverStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.status
}

// set records a new session, or else why there is none.
func (s *server) set(session *mcp.ClientSession, failure string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.status.Starts == 0 && s.status.Failure == "" {
		close(s.tried)
	}
	if session != nil {
		s.status.Starts++
		close(s.up)
	} else {
		s.status.Failure = failure
		if s.session != nil {
			s.up = make(chan struct{})
		}
	}
	s.session, s.status.Running = session, session != nil
}

// await returns the session, and waits for one if the server is starting.
func (s *server) await(ctx context.Context) (*mcp.ClientSession, error) {
	ctx, cancel := context.WithTimeout(ctx, restartPatience)
	defer cancel()
	for {
		s.mu.Lock()
		session, up, failure := s.session, s.up, s.status.Failure
		s.mu.Unlock()
		if session != nil {
			return session, nil
		}
		select {
		case <-up:
		case <-ctx.Done():
			return nil, fmt.Errorf("server %q is not running: %s", s.Name, failure)
		}
	}
}

func (s *server) keepRunning(ctx context.Context) {
	for delay := firstDelay; ; delay = min(2*delay, maxDelay) {
		began := time.Now()
		err := s.runOnce(ctx, handshakeVersion)
		if refusal, ok := errors.AsType[*jsonrpc.Error](err); ok && refusal.Code == mcp.CodeUnsupportedProtocolVersion {
			err = s.runOnce(ctx, "")
		}
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > 2*maxDelay {
			delay = firstDelay
		}
		s.out.say("starts again in %s: %v", delay, err)
		s.set(nil, s.out.hide.Replace(err.Error())+s.out.takeTail())
		if !pace.Sleep(ctx, delay) {
			return
		}
	}
}

// runOnce returns why the server has ended. An empty protocol is the newest.
func (s *server) runOnce(ctx context.Context, protocol string) (err error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	tooSlow := fmt.Errorf("it was not ready within %s", startLimit)
	limit := time.AfterFunc(startLimit, func() { stop(tooSlow) })
	defer func() {
		if limit.Stop(); errors.Is(context.Cause(ctx), tooSlow) {
			err = tooSlow
		}
	}()
	if err := s.prepare(ctx); err != nil {
		return err
	}
	transport, wait, err := s.start(ctx)
	if err != nil {
		return err
	}
	err = s.talk(ctx, transport, protocol, func() { limit.Stop() })
	// One that is ending by itself gets the time to, so that its own status is reported.
	defer time.AfterFunc(time.Second, func() { stop(nil) }).Stop()
	if err == nil {
		return fmt.Errorf("it ended with %s", wait())
	}
	return fmt.Errorf("it ended with %s (%w)", wait(), err)
}

// talk connects, and returns when the connection has ended.
func (s *server) talk(ctx context.Context, transport mcp.Transport, protocol string, ready func()) error {
	client := mcp.NewClient(&mcp.Implementation{Name: Name, Version: s.version}, &mcp.ClientOptions{
		// Not even roots: an empty list of them would override the folders that a server was given.
		Capabilities:               &mcp.ClientCapabilities{},
		ToolListChangedHandler:     func(context.Context, *mcp.ToolListChangedRequest) { s.changed.Notify() },
		PromptListChangedHandler:   func(context.Context, *mcp.PromptListChangedRequest) { s.changed.Notify() },
		ResourceListChangedHandler: func(context.Context, *mcp.ResourceListChangedRequest) { s.changed.Notify() },
		ProgressNotificationHandler: func(_ context.Context, r *mcp.ProgressNotificationClientRequest) {
			if watcher, ok := s.watchers.Load(fmt.Sprint(r.Params.ProgressToken)); ok {
				watcher.(func(*mcp.ProgressNotificationParams))(r.Params)
			}
		},
	})
	session, err := client.Connect(ctx, transport, &mcp.ClientSessionOptions{ProtocolVersion: protocol})
	if err != nil {
		return err
	}
	defer session.Close()
	found, err := listFeatures(ctx, session)
	if err != nil {
		return err
	}
	ready()
	s.offer(s, found)
	s.set(session, "")
	s.out.say("is running, with %d tools", len(found.tools))
	ended := make(chan error, 1)
	go func() { ended <- session.Wait() }()
	for {
		select {
		case err := <-ended:
			s.set(nil, "it is ending")
			return err
		case <-s.changed:
			if found, err := listFeatures(ctx, session); err != nil {
				s.out.say("keeps its old lists: %v", err)
			} else {
				s.offer(s, found)
			}
		}
	}
}
