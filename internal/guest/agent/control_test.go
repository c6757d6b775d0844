package agent

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"math"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/testkit/fakeclock"
)

func (f *fixture) dialControl(ctx context.Context, _ int) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", f.control.Listener.Addr().String())
}

// host is the client that the API service would use.
func (f *fixture) host() *guest.Client { return guest.NewClient(f.dialControl) }

func (f *fixture) frozen() bool {
	state, err := os.ReadFile(f.cgroup + "/cgroup.freeze")
	f.must(err)
	return string(state) == "1"
}

func TestWakeSetsTheClockEntropyAndVariablesAndThaws(t *testing.T) {
	f := newFixture(t)
	host, before := f.host(), time.Now().UnixNano()
	f.must(freeze(t, host, "pause"), host.Wake(t.Context(), guest.Wake{Env: map[string]string{"A": "1", "B": "1"}, StayFrozen: true}))
	if !f.frozen() {
		t.Error("a guest that was to stay frozen has thawed")
	}
	f.must(host.Wake(t.Context(), guest.Wake{Env: map[string]string{"B": "2"}}))
	f.expectReply(f.request(http.MethodGet, "/envs", nil), http.StatusOK, `{"A":"1","B":"2"}`)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.frozen() || f.clock < before || len(f.entropy) != 64 || bytes.Equal(f.entropy, make([]byte, 64)) {
		t.Errorf("frozen: %v, the clock %d, the entropy %x", f.frozen(), f.clock, f.entropy)
	}
}

func TestWakeDropsOtherConnectionsButNotTheirCommands(t *testing.T) {
	f := newFixture(t)
	p, stream := f.start(envd.StartRequest{Process: script("cat")})
	f.must(f.host().Wake(t.Context(), guest.Wake{}))
	if stream.Receive() || stream.Err() == nil {
		t.Error("the stream from before the restore is still open, or has ended cleanly")
	}
	if f.agent.processes.find(p, false) == nil {
		t.Error("its command has ended")
	}
}

func TestAFreezeThatArrivesAfterItsThawIsIgnored(t *testing.T) {
	f := newFixture(t)
	host := f.host()
	f.must(host.Thaw(t.Context(), "late"), freeze(t, host, "late"))
	if f.frozen() {
		t.Error("the late freeze took effect")
	}
	f.must(freeze(t, host, "next"), freeze(t, host, "next"))
	if !f.frozen() {
		t.Error("the next freeze did not")
	}
	f.must(host.Thaw(t.Context(), "next"))
	if f.frozen() {
		t.Error("one thaw has not undone a repeated freeze")
	}
}

func TestNoCommandStartsWhileTheOthersAreFrozen(t *testing.T) {
	f := newFixture(t)
	acct, err := f.agent.account("")
	f.must(err)
	fakeclock.Run(t, func(t *testing.T) {
		table := newProcessTable(f.agent.cgroup, newFreezer(f.agent.cgroup), new(activity))
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := table.freezer.freeze(ctx, "pause"); err != nil {
			t.Fatal(err)
		}
		if _, _, err := table.start(ctx, launch{StartRequest: &envd.StartRequest{Process: envd.Command{Cmd: "/missing"}}, account: acct}); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the start did not wait: %v", err)
		}
	})
}

func TestTheLogLastsThroughAResumeButIsNotInherited(t *testing.T) {
	f := newFixture(t)
	host := f.host()
	logAfterWaking := func(id string) []guest.LogLine {
		f.must(host.Wake(t.Context(), guest.Wake{Env: map[string]string{guest.IDVariable: id}}))
		activity, err := host.Activity(t.Context(), guest.ActivityQuery{Log: true})
		f.must(err)
		return activity.Log
	}
	logAfterWaking("parent")
	f.run(script("exit 2"), "")
	var log []guest.LogLine
	for len(log) < 2 { // the end is logged just after the client has heard of it
		log = logAfterWaking("parent")
	}
	if !strings.HasSuffix(log[0].Message, "started: sh -c exit 2") || !strings.HasSuffix(log[1].Message, "ended: exit status 2") {
		t.Errorf("the log is %v", log)
	}
	if log := logAfterWaking("child"); len(log) > 0 {
		t.Errorf("a fork has inherited %v", log)
	}
}

func TestTheLogKeepsItsLastLines(t *testing.T) {
	var a activity
	for i := range guest.MaxLogLines + 3 {
		a.log("%d", i)
	}
	if log := a.report(guest.ActivityQuery{Log: true}).Log; len(log) != guest.MaxLogLines || log[0].Message != "3" {
		t.Errorf("it has %d lines, from %v", len(log), log[0])
	}
}

func TestSamplesAreReportedByTime(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		var a activity
		start := time.Now().Unix()
		for range 4 {
			a.sample()
			time.Sleep(sampleInterval)
		}
		got := a.report(guest.ActivityQuery{From: start + 5, To: start + 10}).Samples
		if len(got) != 2 || got[0].Unix != start+5 || len(a.report(guest.ActivityQuery{To: math.MaxInt64}).Samples) != 4 {
			t.Fatalf("got %+v", got)
		}
		if s := got[0]; s.CPUs == 0 || s.MemUsed == 0 || s.MemUsed >= s.MemTotal || s.DiskUsed > s.DiskTotal {
			t.Errorf("the sample is %+v", s)
		}
	})
}

func TestOnlyRootAndTheDefaultUserReadTheVariables(t *testing.T) {
	a := &agent{env: map[string]string{"SECRET": "1"}}
	if !a.mayReadVariables(0) || a.mayReadVariables(noAccount) {
		t.Error("root is refused, or a stranger is not")
	}
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	client, server := os.NewFile(uintptr(pair[0]), "client"), os.NewFile(uintptr(pair[1]), "server")
	defer client.Close()
	conn, err := net.FileConn(server)
	if err := errors.Join(err, server.Close()); err != nil {
		t.Fatal(err)
	}
	a.sendVariables(conn.(*net.UnixConn))
	var got, want map[string]string
	if a.mayReadVariables(os.Getuid()) {
		want = a.env
	}
	if err := json.NewDecoder(client).Decode(&got); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v: %v", got, want, err)
	}
}

func TestABuildPreparesAFolderAndCopiesIntoIt(t *testing.T) {
	f := newFixture(t)
	// The empty user is the default. A name could add an account to this host.
	prepared, err := f.host().Prepare(t.Context(), guest.Prepare{Dir: f.path("app")})
	if err != nil || prepared.Home == "" {
		t.Fatalf("prepared %+v: %v", prepared, err)
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	f.must(w.AddFS(fstest.MapFS{"a": {Data: []byte("content"), Mode: 0o644}}), w.Close())
	f.must(f.host().Copy(t.Context(), guest.Copy{Source: "a", Target: f.path("app")}, bytes.NewReader(archive.Bytes())))
	f.expectFile("app/a", "content")
	if err := f.host().Copy(t.Context(), guest.Copy{Source: "b", Target: f.path("app")}, &archive); err == nil || !strings.Contains(err.Error(), "lies outside") {
		t.Errorf("a file that the source does not name gave %v", err)
	}
}

func (f *fixture) listen() net.Listener {
	l, err := new(net.ListenConfig).Listen(f.Context(), "tcp", "127.0.0.1:0")
	f.must(err)
	f.Cleanup(func() { _ = l.Close() })
	return l
}

func TestATunnelPassesOnTheEndOfEachDirection(t *testing.T) {
	f := newFixture(t)
	service := f.listen()
	go func() {
		if conn, err := service.Accept(); err == nil {
			request, _ := io.ReadAll(conn)
			_, _ = conn.Write(bytes.ToUpper(request))
			_ = conn.Close()
		}
	}()
	conn, err := guest.DialLoopback(t.Context(), f.dialControl, service.Addr().(*net.TCPAddr).Port)
	f.must(err)
	defer conn.Close()
	_, err = io.WriteString(conn, "hello")
	f.must(err, conn.(*net.TCPConn).CloseWrite())
	if got, err := io.ReadAll(conn); err != nil || string(got) != "HELLO" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestTheHostAnswersAPortOfTheGuestForEachOfItsListeners(t *testing.T) {
	f := newFixture(t)
	free := f.listen()
	f.must(free.Close())
	for range 2 {
		l, err := f.host().Listen(t.Context(), free.Addr().(*net.TCPAddr).Port)
		f.must(err)
		inside, err := new(net.Dialer).DialContext(t.Context(), "tcp", free.Addr().String())
		f.must(err)
		outside, err := l.Accept()
		f.must(err)
		_, err = io.WriteString(outside, "hello")
		f.must(err, outside.Close(), l.Close())
		if got, err := io.ReadAll(inside); err != nil || string(got) != "hello" {
			t.Errorf("got %q, %v", got, err)
		}
		f.must(inside.Close())
	}
}

func TestOnlyTheHostIsAccepted(t *testing.T) {
	f := newFixture(t)
	host := netip.MustParseAddr("127.0.0.2")
	l := hostOnly{f.listen(), host}
	for _, from := range []net.IP{net.IPv4(127, 0, 0, 1), host.AsSlice()} {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: from}}).DialContext(t.Context(), "tcp", l.Addr().String())
		f.must(err)
		defer conn.Close()
	}
	accepted, err := l.Accept()
	f.must(err)
	defer accepted.Close()
	if from := accepted.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(); from != host {
		t.Errorf("a connection from %s was accepted", from)
	}
}

func freeze(t *testing.T, host *guest.Client, token string) error {
	_, err := host.Freeze(t.Context(), token)
	return err
}
