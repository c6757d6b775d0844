package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"connectrpc.com/connect"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/testkit/fakeclock"
)

func script(text string) envd.Command { return envd.Command{Cmd: "sh", Args: []string{"-c", text}} }

func (f *fixture) client() *envd.Client { return envd.NewClient(f.envd.Client(), f.envd.URL, nil) }

// run runs a command to its end.
func (f *fixture) run(command envd.Command, user string) (stdout, stderr string, end envd.End) {
	f.Helper()
	var out, errOut strings.Builder
	end, err := f.client().Run(f.Context(), command, user, &out, &errOut)
	f.must(err)
	return out.String(), errOut.String(), end
}

type events = *connect.ServerStreamForClient[envd.EventResponse]

func (f *fixture) start(req envd.StartRequest) (envd.Selector, events) {
	f.Helper()
	stream := openStream[envd.EventResponse](f, envd.ProcessStart, req)
	return *next(f, stream).Event.Start, stream
}

// finish reads a stream to the end of its command, and returns the output of stdout or the terminal.
func (f *fixture) finish(stream events) (string, envd.End) {
	f.Helper()
	var output []byte
	for {
		event := next(f, stream).Event
		if event.End != nil {
			return string(output), *event.End
		}
		if event.Data != nil {
			output = slices.Concat(output, event.Data.Stdout, event.Data.PTY)
		}
	}
}

func (f *fixture) tell(procedure string, req envd.ProcessRequest) error {
	return f.client().Call(f.Context(), procedure, req)
}

func TestACommandsOutputAndExit(t *testing.T) {
	f := newFixture(t)
	stdout, stderr, end := f.run(script("echo out; echo err >&2; exit 3"), "")
	want := envd.End{ExitCode: 3, Exited: true, Status: "exit status 3", Error: "exit status 3"}
	if stdout != "out\n" || stderr != "err\n" || end != want {
		t.Errorf("got %q, %q, %+v", stdout, stderr, end)
	}
	if _, _, end := f.run(script("true"), ""); end != (envd.End{Exited: true, Status: "exit status 0"}) {
		t.Errorf("a success ended as %+v", end)
	}
}

func TestLongOutputArrivesWholeAndInOrder(t *testing.T) {
	f := newFixture(t)
	var want strings.Builder
	for i := 1; i <= 100_000; i++ {
		fmt.Fprintln(&want, i)
	}
	if got, _, _ := f.run(script("seq 100000"), ""); got != want.String() {
		t.Errorf("%d bytes differ from the %d expected", len(got), want.Len())
	}
}

func TestACommandEndsThoughItsChildKeepsItsOutputOpen(t *testing.T) {
	f := newFixture(t)
	f.must(syscall.Mkfifo(f.path("go"), 0o600), syscall.Mkfifo(f.path("done"), 0o600))
	got, _, end := f.run(script("(read word <go; seq 100000 && echo survived >done) & seq 20000"), "")
	if !strings.HasSuffix(got, "\n20000\n") || end.ExitCode != 0 {
		t.Fatalf("got %d bytes, %+v", len(got), end)
	}
	// The child can still write more than a pipe holds.
	f.must(os.WriteFile(f.path("go"), []byte("now\n"), 0))
	f.expectFile("done", "survived\n")
}

func TestASlowClientGetsAllThatACommandWroteBeforeItsEnd(t *testing.T) {
	f := newFixture(t)
	acct, err := f.agent.account("")
	f.must(err)
	request := &envd.StartRequest{Process: script("sleep 5 & head -c 60000 /dev/zero")}
	p, l, err := f.agent.processes.start(t.Context(), launch{StartRequest: request, account: acct, env: f.agent.environment(acct, nil)})
	f.must(err)
	defer func() { _ = syscall.Kill(-p.pid, syscall.SIGKILL) }()
	<-p.reaped
	time.Sleep(2 * lateOutput)
	got := 0
	follow(p, l, func(data []byte) { got += len(data) })
	if got != 60000 {
		t.Errorf("got %d bytes", got)
	}
}

func TestSignalsThatEndACommandReachItsWholePipeline(t *testing.T) {
	f := newFixture(t)
	f.must(syscall.Mkfifo(f.path("held"), 0o600))
	for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		p, stream := f.start(envd.StartRequest{Process: script("sleep 1000 | sleep 1000 >held")})
		held, err := os.Open(f.path("held"))
		f.must(err, f.tell(envd.ProcessSendSignal, envd.ProcessRequest{Process: p, Signal: envd.Signal(sig)}))
		if list := f.agent.processes.running(); sig == syscall.SIGKILL && len(list) > 0 {
			t.Errorf("after a kill the list is %v", list)
		}
		f.finish(stream)
		f.must(held.SetReadDeadline(time.Now().Add(time.Minute)))
		_, err = io.ReadAll(held) // ends when the last sleep has
		f.must(err, held.Close())
	}
}

func TestACommandRunsAsTheUserThatIsAskedFor(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("giving a command's pipes to another user needs root")
	}
	f := newFixture(t)
	got, _, _ := f.run(script("echo $USER $HOME"), "1987654")
	want := syscall.Credential{Uid: noAccount, Gid: noAccount, Groups: []uint32{noAccount}}
	f.mu.Lock()
	defer f.mu.Unlock()
	if got != "1987654 /\n" || !reflect.DeepEqual(f.credential, want) {
		t.Errorf("it printed %q, with %+v", got, f.credential)
	}
}

func TestLaterSourcesOfVariablesWin(t *testing.T) {
	f := newFixture(t)
	f.agent.root.Env = []string{"A=image", "B=image", "C=image", "malformed"}
	f.agent.env = map[string]string{"B": "sandbox", "C": "sandbox"}
	command := script(`echo $A $B $C "$AGENTENV_PATH"`)
	command.Envs = map[string]string{"C": "request"}
	if got, _, _ := f.run(command, ""); got != "image sandbox request \n" {
		t.Errorf("got %q", got)
	}
	path := "/opt/bin:" + guest.DefaultPath
	command.Envs["PATH"] = path
	if got, _, _ := f.run(command, ""); !strings.HasSuffix(got, " "+path+"\n") {
		t.Errorf("a PATH of its own is not kept for login shells: %q", got)
	}
}

func TestALoginShellWithoutTheVariableGetsTheImagesPath(t *testing.T) {
	f := newFixture(t)
	const path = "/it's $HOME/`id`:/usr/bin:/bin"
	f.write("profile", pathProfile(guest.Root{Env: []string{"PATH=" + path}}))
	if got, _, _ := f.run(script(`. ./profile; echo "$PATH"; AGENTENV_PATH=/own; . ./profile; . ./profile; echo "$PATH"`), ""); got != path+"\n/own\n" {
		t.Errorf("got %q", got)
	}
}

func TestACommandsWorkingDirectory(t *testing.T) {
	f := newFixture(t)
	f.write("sub/file", "")
	expect := func(cwd, want string) {
		t.Helper()
		if got, _, _ := f.run(envd.Command{Cmd: "pwd", Cwd: cwd}, ""); got != want+"\n" {
			t.Errorf("with %q it ran in %q, want %q", cwd, got, want)
		}
	}
	expect("", f.dir)
	expect(f.path("sub"), f.path("sub"))
	f.must(os.RemoveAll(f.dir))
	expect("", "/")
}

func TestCommandsThatCannotStart(t *testing.T) {
	f := newFixture(t)
	f.write("plain", "")
	for words, command := range map[string]envd.Command{
		"was not found in PATH": {Cmd: "plain", Envs: map[string]string{"PATH": f.dir}},
		"permission denied":     {Cmd: f.path("plain")},
		"does not exist":        {Cmd: "true", Cwd: f.path("missing")},
	} {
		_, err := f.client().Run(t.Context(), command, "", io.Discard, io.Discard)
		f.expectError(err, connect.CodeInvalidArgument, words)
	}
	_, err := f.client().Run(t.Context(), script("true"), "no-such-user", io.Discard, io.Discard)
	f.expectError(err, connect.CodeUnauthenticated, "invalid username: 'no-such-user'")
	if left, _ := filepath.Glob(f.cgroup + "/commands/*"); len(left) > 0 {
		t.Errorf("the cgroups %v are left", left)
	}
}

func TestInput(t *testing.T) {
	f := newFixture(t)
	cat, stream := f.start(envd.StartRequest{Process: script("cat")})
	f.must(f.tell(envd.ProcessSendInput, envd.ProcessRequest{Process: cat, Input: envd.Input{Stdin: []byte("one ")}}))
	input := clientOf[envd.StreamInputRequest, envd.Empty](f, envd.ProcessStreamInput).CallClientStream(t.Context())
	f.must(input.Send(&envd.StreamInputRequest{Start: &envd.ProcessRequest{Process: cat}}))
	f.must(input.Send(&envd.StreamInputRequest{Data: &envd.ProcessRequest{Input: envd.Input{Stdin: []byte("two")}}}))
	_, err := input.CloseAndReceive()
	f.must(err, f.tell(envd.ProcessCloseStdin, envd.ProcessRequest{Process: cat}))
	if got, end := f.finish(stream); got != "one two" || end.ExitCode != 0 {
		t.Errorf("got %q, %+v", got, end)
	}
}

func TestCallsThatACommandCannotTake(t *testing.T) {
	f := newFixture(t)
	p, _ := f.start(envd.StartRequest{Process: script("exec sleep 1000"), Stdin: new(false)})
	data := []byte("x")
	f.expectError(f.tell(envd.ProcessSendInput, envd.ProcessRequest{Process: p, Input: envd.Input{Stdin: data}}), connect.CodeFailedPrecondition, "no open stdin")
	f.expectError(f.tell(envd.ProcessSendInput, envd.ProcessRequest{Process: p, Input: envd.Input{PTY: data}}), connect.CodeFailedPrecondition, "no terminal")
	f.expectError(f.tell(envd.ProcessUpdate, envd.ProcessRequest{Process: p, PTY: new(envd.Terminal)}), connect.CodeFailedPrecondition, "no terminal")
	f.expectError(f.tell(envd.ProcessSendSignal, envd.ProcessRequest{Process: p}), connect.CodeInvalidArgument, "a signal is required")
	f.expectError(f.tell(envd.ProcessCloseStdin, envd.ProcessRequest{Process: envd.Selector{Tag: "other"}}), connect.CodeNotFound, "tag other")
}

func TestATerminal(t *testing.T) {
	if _, err := os.Stat("/dev/pts/ptmx"); err != nil {
		t.Skipf("this host has no pseudo-terminals: %v", err)
	}
	f := newFixture(t)
	var size envd.Terminal
	size.Size.Cols, size.Size.Rows = 80, 24
	p, stream := f.start(envd.StartRequest{Process: script("read word; stty size; echo got $word"), PTY: &size})
	f.expectError(f.tell(envd.ProcessCloseStdin, envd.ProcessRequest{Process: p}), connect.CodeInvalidArgument, "Ctrl+D")
	size.Size.Cols = 132
	f.must(f.tell(envd.ProcessUpdate, envd.ProcessRequest{Process: p, PTY: &size}))
	f.must(f.tell(envd.ProcessSendInput, envd.ProcessRequest{Process: p, Input: envd.Input{PTY: []byte("hello\n")}}))
	if got, _ := f.finish(stream); !strings.HasSuffix(got, "24 132\r\ngot hello\r\n") {
		t.Errorf("got %q", got)
	}
}

func TestACommandThatClosesItsTerminalIsNotHungUpOn(t *testing.T) {
	if _, err := os.Stat("/dev/pts/ptmx"); err != nil {
		t.Skipf("this host has no pseudo-terminals: %v", err)
	}
	f := newFixture(t)
	_, stream := f.start(envd.StartRequest{Process: script("exec <&- >&- 2>&-; sleep 0.2; echo again >/dev/tty"), PTY: new(envd.Terminal)})
	if got, end := f.finish(stream); got != "again\r\n" || end.Error != "" {
		t.Errorf("got %q, %+v", got, end)
	}
}

func TestACommandOutlivesItsStreamAndIsFoundByItsTag(t *testing.T) {
	f := newFixture(t)
	p, first := f.start(envd.StartRequest{Process: script("read word; echo $word"), Tag: "echo"})
	f.must(first.Close())
	list, err := call[envd.ListResponse](f, envd.ProcessList, envd.Empty{})
	if err != nil || len(list.Processes) != 1 || list.Processes[0].PID != p.PID || list.Processes[0].Tag != "echo" {
		t.Fatalf("the list is %+v: %v", list, err)
	}
	byTag := envd.ProcessRequest{Process: envd.Selector{Tag: "echo"}, Input: envd.Input{Stdin: []byte("hello\n")}}
	var listeners []events
	for range 2 {
		stream := openStream[envd.EventResponse](f, envd.ProcessConnect, byTag)
		next(f, stream)
		listeners = append(listeners, stream)
	}
	f.must(f.tell(envd.ProcessSendInput, byTag))
	for _, stream := range listeners {
		if got, _ := f.finish(stream); got != "hello\n" {
			t.Errorf("a listener got %q", got)
		}
	}

	f.expectError(f.tell(envd.ProcessSendInput, byTag), connect.CodeNotFound, "not found")
	if _, end := f.finish(openStream[envd.EventResponse](f, envd.ProcessConnect, byTag)); !end.Exited {
		t.Errorf("a late listener got %+v", end)
	}
	again, _ := f.start(envd.StartRequest{Process: script("cat"), Tag: "echo"})
	if got := next(f, openStream[envd.EventResponse](f, envd.ProcessConnect, byTag)).Event.Start; *got != again {
		t.Errorf("the tag leads to %v, and not to the running %v", got, again)
	}
}

func TestAKillIsBlamedOnMemoryOnlyIfTheKernelCountedOne(t *testing.T) {
	const outOfMemory = " (the sandbox ran out of memory)"
	f := newFixture(t)
	kills := 0
	for _, c := range []struct {
		counted, byClient bool
		want              string
	}{{false, false, ""}, {true, false, outOfMemory}, {true, true, ""}} {
		p, stream := f.start(envd.StartRequest{Process: script("exec sleep 1000")})
		if c.counted {
			kills++
			f.must(os.WriteFile(f.cgroup+"/memory.events", fmt.Appendf(nil, "oom 9\noom_kill %d\noom_group_kill 0\n", kills), 0o600))
		}
		if c.byClient {
			f.must(f.tell(envd.ProcessSendSignal, envd.ProcessRequest{Process: p, Signal: 9}))
		} else {
			f.must(syscall.Kill(p.PID, syscall.SIGKILL))
		}
		if _, end := f.finish(stream); end.Exited || end.ExitCode != -1 || end.Error != "signal: killed"+c.want {
			t.Errorf("%+v ended as %+v", c, end)
		}
	}
}

func TestWhenACommandsCgroupIsKilled(t *testing.T) {
	for name, c := range map[string]struct {
		alone, want bool
		timeout     time.Duration
	}{
		"not if it ends in time": {timeout: time.Hour},
		"at its deadline":        {timeout: time.Second, want: true},
		"at its end if alone":    {timeout: time.Hour, alone: true, want: true},
	} {
		t.Run(name, func(t *testing.T) {
			fakeclock.Run(t, func(t *testing.T) {
				cgroup, err := os.OpenRoot(t.TempDir())
				if err != nil {
					t.Fatal(err)
				}
				defer cgroup.Close()
				p := &process{sandbox: cgroup, cgroup: ".", alone: c.alone, reaped: make(chan struct{}), ended: make(chan struct{})}
				time.AfterFunc(time.Minute, func() { close(p.reaped) })
				p.finish(time.Now().Add(c.timeout))
				time.Sleep(2 * time.Hour)
				if _, err := cgroup.Stat("cgroup.kill"); (err == nil) != c.want {
					t.Errorf("looking for the kill gave %v", err)
				}
			})
		})
	}
}

func TestASilentStreamGetsKeepalivesUntilItsDeadline(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		p := &process{listeners: map[*listener]struct{}{}}
		ctx, cancel := context.WithTimeout(t.Context(), 35*time.Second)
		defer cancel()
		keepalives := 0
		interval := keepaliveInterval(http.Header{"Keepalive-Ping-Interval": {"10"}})
		err := streamEvents(ctx, p, p.listen(), interval, func(r *envd.EventResponse) error {
			if r.Event.Keepalive != nil {
				keepalives++
			}
			return nil
		})
		if keepalives != 3 || !errors.Is(err, context.DeadlineExceeded) || len(p.listeners) > 0 {
			t.Errorf("%d keepalives, then %v, with %d listeners left", keepalives, err, len(p.listeners))
		}
	})
}
