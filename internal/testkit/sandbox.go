package testkit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
)

// Sandbox is a client's handle on one.
type Sandbox struct {
	ID         string
	Connection httpapi.Connection
	client     *Client
}

// Through returns a handle that calls another host.
func (s *Sandbox) Through(h *Host) *Sandbox { return s.client.Through(h).Sandbox(s.Connection) }

// Do calls a route below the sandbox's path.
func (s *Sandbox) Do(method, action string, body any) Reply {
	return s.client.Do(method, strings.TrimSuffix("/sandboxes/"+s.ID+"/"+action, "/"), body)
}

// Post is Do for the usual method.
func (s *Sandbox) Post(action string, body any) Reply { return s.Do("POST", action, body) }

func (s *Sandbox) t() testing.TB { return s.client.host.T }

// Pause must succeed.
func (s *Sandbox) Pause() {
	s.t().Helper()
	s.Post("pause", nil).Expect(http.StatusNoContent)
}

// Resume must succeed, and gives the sandbox an hour.
func (s *Sandbox) Resume() {
	s.t().Helper()
	s.Post("connect", Object{"timeout": 3600}).Expect(http.StatusCreated)
}

// Kill must succeed.
func (s *Sandbox) Kill() {
	s.t().Helper()
	s.Do("DELETE", "", nil).Expect(http.StatusNoContent)
}

// Snapshot must succeed, and returns the reference of the new snapshot.
func (s *Sandbox) Snapshot(name string) string {
	s.t().Helper()
	return As[httpapi.Snapshot](s.Post("snapshots", Object{"name": name}).Expect(http.StatusCreated)).SnapshotID
}

// Fork must succeed for every child.
func (s *Sandbox) Fork(count int) (children []*Sandbox) {
	s.t().Helper()
	for _, child := range As[[]httpapi.Forked](s.Post("fork", Object{"count": count, "timeout": 3600}).Expect(http.StatusCreated)) {
		if child.Error != nil {
			s.t().Fatal(child.Error)
		}
		children = append(children, s.client.Sandbox(*child.Sandbox))
	}
	return children
}

// Get describes a running or paused sandbox.
func (s *Sandbox) Get() httpapi.Detail {
	s.t().Helper()
	return As[httpapi.Detail](s.Do("GET", "", nil).Expect(http.StatusOK))
}

// State is "running", "paused", "lost" or "gone".
func (s *Sandbox) State() string {
	s.t().Helper()
	for _, listed := range s.client.List("state=running,paused,lost") {
		if listed.SandboxID == s.ID {
			return string(listed.State)
		}
	}
	return "gone"
}

// TryRun runs a script of the fake guests' shell through the proxy, and returns its output as words between single spaces.
func (s *Sandbox) TryRun(script string) (string, error) {
	var out strings.Builder
	header := http.Header{httpapi.SandboxHeader: {s.ID}, httpapi.TokenHeader: {s.Connection.EnvdAccessToken}}
	ctx, cancel := context.WithTimeout(s.t().Context(), 5*time.Minute)
	defer cancel()
	end, err := envd.NewClient(s.client.http(), "http://api.test", header).Run(ctx, envd.Command{Cmd: "sh", Args: []string{"-c", script}}, "", &out, &out)
	if err == nil && end.ExitCode != 0 {
		err = errors.New(end.Error)
	}
	return strings.Join(strings.Fields(out.String()), " "), err
}

// Run is TryRun that must succeed.
func (s *Sandbox) Run(script string) string {
	s.t().Helper()
	out, err := s.TryRun(script)
	if err != nil {
		s.t().Fatalf("%s: %v", script, err)
	}
	return out
}

// Visit makes a request to one of the sandbox's ports, by its host name and with more headers.
func (s *Sandbox) Visit(port int, headers ...string) Reply {
	return s.client.With(append(headers, "Host", fmt.Sprintf("%d-%s.test", port, s.ID))...).Do("GET", "/", nil)
}
