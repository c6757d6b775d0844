package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"connectrpc.com/connect"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

// fixture is an agent behind its real handlers. Its default user is the one that runs the test, its cgroups are plain
// folders, and it leaves the clock and the random generator alone. It reaps every child, so tests cannot run in parallel.
type fixture struct {
	*testing.T
	agent         *agent
	envd, control *httptest.Server
	dir           string // the image's working directory
	cgroup        string

	mu sync.Mutex
	// These record what the agent has asked of the kernel.
	credential syscall.Credential
	clock      int64
	entropy    []byte
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{T: t, cgroup: t.TempDir()}
	var err error
	f.dir, err = filepath.EvalSymlinks(t.TempDir())
	f.must(err)
	f.must(os.WriteFile(f.cgroup+"/cgroup.freeze", []byte("0"), 0o600), os.WriteFile(f.cgroup+"/cgroup.events", []byte("frozen 1\n"), 0o600))

	cgroup, err := os.OpenRoot(f.cgroup)
	f.must(err)
	t.Cleanup(func() { _ = cgroup.Close() })
	f.agent = newAgent(kernel{cgroup: cgroup}, func(entropy []byte) error { return f.locked(func() { f.entropy = entropy }) })
	f.agent.setClock = func(unixNano int64) error { return f.locked(func() { f.clock = unixNano }) }
	f.agent.root = &guest.Root{User: fmt.Sprintf("%d:%d", os.Getuid(), os.Getgid()), WorkingDir: f.dir}
	f.agent.processes.forkExec = func(program string, argv []string, attr *syscall.ProcAttr) (int, error) {
		_ = f.locked(func() { f.credential = *attr.Sys.Credential })
		attr.Sys.Credential = nil
		attr.Sys.UseCgroupFD = false
		return syscall.ForkExec(program, argv, attr)
	}

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGCHLD)
	var reaper sync.WaitGroup
	reaper.Go(func() { f.agent.processes.reapOn(signals) })
	t.Cleanup(func() {
		f.killCommands()
		signal.Stop(signals)
		close(signals)
		reaper.Wait()
	})
	f.envd = f.serve(f.agent.envdHandler())
	f.control = f.serve(f.agent.controlHandler())
	return f
}

func (f *fixture) locked(fn func()) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	fn()
	return nil
}

func (f *fixture) serve(h http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(nil)
	server.Config = f.agent.peers.newServer(h)
	server.Start()
	f.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server
}

func (f *fixture) killCommands() {
	for _, info := range f.agent.processes.running() {
		if p := f.agent.processes.find(envd.Selector{PID: info.PID}, false); p != nil {
			p.killSession()
			<-p.ended
		}
	}
}

func (f *fixture) must(errs ...error) {
	f.Helper()
	if err := errors.Join(errs...); err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) path(name string) string { return filepath.Join(f.dir, name) }

// write makes a file, and the folders above it.
func (f *fixture) write(name, content string) {
	f.Helper()
	f.must(os.MkdirAll(filepath.Dir(f.path(name)), 0o755), os.WriteFile(f.path(name), []byte(content), 0o644))
}

func (f *fixture) expectFile(name, want string) {
	f.Helper()
	if got, err := os.ReadFile(f.path(name)); err != nil || string(got) != want {
		f.Errorf("%s has %q, want %q: %v", name, got, want, err)
	}
}

func (f *fixture) expectError(err error, code connect.Code, words string) {
	f.Helper()
	if err == nil || connect.CodeOf(err) != code || !strings.Contains(err.Error(), words) {
		f.Errorf("got %v, want %v about %q", err, code, words)
	}
}

// plainJSON is a client's side of the protocol's encoding.
type plainJSON struct{}

func (plainJSON) Name() string                       { return "json" }
func (plainJSON) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (plainJSON) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func clientOf[In, Out any](f *fixture, procedure string) *connect.Client[In, Out] {
	return connect.NewClient[In, Out](f.envd.Client(), f.envd.URL+procedure, connect.WithCodec(plainJSON{}))
}

// call makes a unary RPC.
func call[Out, In any](f *fixture, procedure string, in In) (out Out, err error) {
	resp, err := clientOf[In, Out](f, procedure).CallUnary(f.Context(), connect.NewRequest(&in))
	if err != nil {
		return out, err
	}
	return *resp.Msg, nil
}

// openStream makes a streaming RPC, which lasts until it is closed or the test ends.
func openStream[Out, In any](f *fixture, procedure string, in In) *connect.ServerStreamForClient[Out] {
	f.Helper()
	stream, err := clientOf[In, Out](f, procedure).CallServerStream(f.Context(), connect.NewRequest(&in))
	f.must(err)
	f.Cleanup(func() { _ = stream.Close() })
	return stream
}

func next[Out any](f *fixture, stream *connect.ServerStreamForClient[Out]) Out {
	f.Helper()
	if !stream.Receive() {
		f.Fatalf("the stream has ended: %v", stream.Err())
	}
	return *stream.Msg()
}

type reply struct {
	status int
	header http.Header
	body   string
}

// request calls a REST route. header has names and values in turn.
func (f *fixture) request(method, target string, body []byte, header ...string) reply {
	f.Helper()
	req, err := http.NewRequestWithContext(f.Context(), method, f.envd.URL+target, bytes.NewReader(body))
	f.must(err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := f.envd.Client().Do(req)
	f.must(err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	f.must(err)
	return reply{resp.StatusCode, resp.Header, string(text)}
}

func (f *fixture) expectReply(got reply, status int, words string) {
	f.Helper()
	if got.status != status || !strings.Contains(got.body, words) {
		f.Errorf("got %d %.200q, want %d with %q", got.status, got.body, status, words)
	}
}
