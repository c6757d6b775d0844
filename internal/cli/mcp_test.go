package cli

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/mcpserver"
	"agentenv/internal/testkit"
)

func withMCP(t *testing.T, o mcpserver.Options, test func(*testkit.Host, *mcpAgent)) {
	testkit.Run(t, func(site *testkit.Site) {
		h := site.AddHost()
		test(h, newMCPAgent(site, h.WithKey(h.NewKey(auth.DefaultTeam, auth.Member)), o))
	})
}

func mcpStates(h *testkit.Host) map[string]string {
	states := map[string]string{}
	for _, s := range h.List("state=running,paused,lost") {
		states[s.SandboxID] = string(s.State)
	}
	return states
}

func mcpSnapshotCount(h *testkit.Host) int {
	return len(testkit.As[[]httpapi.Snapshot](h.Do("GET", "/snapshots", nil)))
}

func TestMCPForksComparesAndRollsBack(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		id := a.create("env", map[string]string{"WORD": "one"})
		a.refused("no checkpoint of its own", "rollback", "sandbox_id", id)
		a.run(id, "echo $WORD >/file")
		first := a.call("checkpoint", "sandbox_id", id, "note", "first").text("checkpoint_id")
		child := a.fork(id)
		a.call("write_file", "sandbox_id", child, "path", "/file", "content", "two\n")
		for _, against := range []string{"", first, id} {
			h.Contains(a.call("diff", "sandbox_id", child, "against", against, "patch", true).column("items", "patch")[0], "-one\n+two\n")
		}
		a.call("rollback", "sandbox_id", child, "checkpoint_id", first)
		h.Equal(a.run(child, "cat /file"), "one\n")
		history := a.call("history", "sandbox_id", child, "output", true)
		h.Equal(history.column("entries", "kind"), []string{"command", "write", "rollback", "command"})
		h.Equal(history.column("entries", "inherited_from")[0], id)
		h.Equal(history.column("entries", "output")[3], "one\n")

		// The default is the newest checkpoint, and not the pause after it.
		h.Pass(time.Second)
		a.run(id, "echo three >/file")
		second := a.checkpoint(id)
		a.run(id, "echo four >/file")
		h.Pass(time.Hour)
		h.Equal(a.call("rollback", "sandbox_id", id).text("checkpoint_id"), second)
		h.Equal(a.run(id, "cat /file"), "three\n")
		h.Equal(a.call("list_checkpoints", "sandbox_id", id).column("items", "note")[1], "first")

		copied := a.create("template", first)
		h.Equal(a.run(copied, "cat /file"), "one\n")
		a.refused("kill_sandbox on the sandboxes", "delete_checkpoint", "checkpoint_id", first)
		a.call("kill_sandbox", "sandbox_id", copied)
		a.call("delete_checkpoint", "checkpoint_id", first)
		h.Equal(a.call("list_checkpoints").column("items", "checkpoint_id"), []string{second})
	})
}

func TestMCPReachesOnlyItsOwn(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		neighbour := newMCPAgent(h.Site, a.api, mcpserver.Options{})
		own, ended, lost := a.create(), neighbour.create(), neighbour.create()
		neighbour.call("kill_sandbox", "sandbox_id", ended)
		neighbour.text(true, "run", "sandbox_id", lost, "command", "reboot")
		others := []string{h.Create().ID, neighbour.create(), ended, lost, "nosuchsandbox"}
		snapshot := neighbour.checkpoint(others[1])
		for _, other := range others {
			for tool, more := range map[string][]any{
				"run": {"command", "pwd"}, "read_file": {"path", "/f"}, "write_file": {"path", "/f", "content", ""},
				"fork": nil, "checkpoint": nil, "rollback": nil, "diff": nil, "history": nil, "kill_sandbox": nil,
			} {
				a.refused("no such sandbox: "+other+"\nCall list_sandboxes", tool, append(more, "sandbox_id", other)...)
			}
			a.refused("no sandbox or checkpoint", "diff", "sandbox_id", own, "against", other)
		}
		for _, other := range []string{snapshot, "base"} {
			a.refused("no sandbox or checkpoint", "diff", "sandbox_id", own, "against", other)
			a.refused("no such checkpoint", "rollback", "sandbox_id", own, "checkpoint_id", other)
			a.refused("no such checkpoint", "delete_checkpoint", "checkpoint_id", other)
		}
		h.Equal(a.call("list_sandboxes").column("items", "sandbox_id"), []string{own})
		h.Equal(a.call("list_checkpoints").text("total"), "0")
		h.Must(a.leave())
		h.Equal(mcpStates(h), map[string]string{others[0]: "running", others[1]: "running", lost: "lost"})
		h.Equal(mcpSnapshotCount(h), 1)
	})
}

func TestMCPWithAllLeavesOthersAsItFoundThem(t *testing.T) {
	withMCP(t, mcpserver.Options{All: true}, func(h *testkit.Host, a *mcpAgent) {
		running, paused := h.Create(), h.Create()
		snapshot := running.Snapshot("theirs")
		paused.Pause()
		long := make(chan string)
		go func() { long <- a.run(paused.ID, "sleep 30; echo done") }()
		h.Pass(time.Second)
		a.run(paused.ID, "echo kept >/file")
		h.Equal(paused.State(), "running")
		h.Equal(<-long, "done\n")
		h.Equal(paused.State(), "paused")

		a.call("rollback", "sandbox_id", running.ID, "checkpoint_id", snapshot)
		h.Contains(a.call("fork", "sandbox_id", paused.ID).text("note"), "killed and not paused")
		a.checkpoint(running.ID)
		a.refused("no such checkpoint", "delete_checkpoint", "checkpoint_id", "base")
		h.Equal(a.call("list_sandboxes").text("total"), "3")
		h.Must(a.leave())
		h.Pass(50 * time.Minute)
		h.Equal(mcpStates(h), map[string]string{running.ID: "running", paused.ID: "paused"})
		h.Equal(mcpSnapshotCount(h), 1)
	})
}

func TestMCPCleansUpWhenItsClientLeaves(t *testing.T) {
	for _, bySignal := range []bool{false, true} {
		withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
			id := a.create()
			a.fork(a.create("template", a.checkpoint(id)))
			h.Pass(time.Hour)
			if bySignal {
				go a.connection.CallTool(h.T.Context(), mcpCall("run", "sandbox_id", id, "command", "sleep 50")) //nolint:errcheck // it is cut off
				h.Pass(time.Second)
				began := time.Now()
				a.signal()
				h.Must(a.wait())
				h.Equal(time.Since(began) < 2*time.Second, true)
			}
			h.Must(a.leave())
			h.Equal(mcpStates(h), map[string]string{})
			h.Equal(mcpSnapshotCount(h), 0)
		})
	}
}

func TestMCPPausesAndResumesAndKeeps(t *testing.T) {
	withMCP(t, mcpserver.Options{Keep: "project", Idle: time.Minute}, func(h *testkit.Host, a *mcpAgent) {
		id := a.create()
		h.Equal(a.call("run", "sandbox_id", id, "command", "sleep 200; echo here >/dev/shm/f", "timeout_seconds", 300).text("exit_code"), "0")
		a.checkpoint(id)
		h.Must(a.leave())
		passing := newMCPAgent(h.Site, a.api, mcpserver.Options{})
		abandoned := passing.create()
		h.Pass(time.Hour)
		h.Equal(mcpStates(h), map[string]string{id: "paused", abandoned: "paused"})
		for _, s := range h.List("state=paused") {
			h.Equal(s.ExpiresAt != nil && time.Until(*s.ExpiresAt).Round(24*time.Hour) == 7*24*time.Hour, s.SandboxID == abandoned)
		}
		h.Must(passing.leave())

		next := newMCPAgent(h.Site, a.api, mcpserver.Options{Keep: "project"})
		h.Equal(next.call("list_checkpoints").text("total"), "1")
		h.Equal(next.run(id, "cat /dev/shm/f"), "here\n")
		h.Equal(mcpStates(h), map[string]string{id: "running"})
	})
}

func TestMCPStopsCommands(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		id := a.create()
		began := time.Now()
		a.call("run", "sandbox_id", id, "command", "sleep 900", "timeout_seconds", 5)
		h.Equal(time.Since(began).Round(time.Second), 5*time.Second)
		h.Equal(a.signals.Load(), int32(0)) // the guest's own deadline kills more than a signal would

		ctx, cancel := context.WithCancel(h.T.Context())
		time.AfterFunc(25*time.Second, cancel)
		call := mcpCall("run", "sandbox_id", id, "command", "sleep 900")
		call.SetProgressToken("token")
		_, err := a.connection.CallTool(ctx, call)
		h.Contains(fmt.Sprint(err), "canceled")
		h.Pass(time.Minute)
		h.Equal([]int32{a.signals.Load(), a.progress.Load()}, []int32{1, 2})
	})
}

func TestMCPErrorsSayWhatToDo(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		a.refused("Call list_templates", "create_sandbox", "template", "missing")
		h.Equal(a.call("list_templates").column("items", "template"), []string{"base"})
		id := a.create()
		a.checkpoint(id)
		a.refused("Call list_sandboxes", "run", "sandbox_id", id, "command", "reboot")
		h.Pass(time.Minute)
		a.refused("rebooted\nCall rollback", "read_file", "sandbox_id", id, "path", "/f")
		a.call("rollback", "sandbox_id", id)
		h.Equal(a.call("run", "sandbox_id", id, "command", "exit 3").text("exit_code"), "3")
		a.refused("Change the arguments", "diff", "sandbox_id", id, "path", "relative")
		a.call("kill_sandbox", "sandbox_id", id)
		a.call("kill_sandbox", "sandbox_id", id)
		a.refused("Call create_sandbox", "fork", "sandbox_id", id)
		h.Equal(a.call("history", "sandbox_id", id, "last", 1).column("entries", "what"), []string{"exit 3"})

		stranger := newMCPAgent(h.Site, h.WithKey("wrong"), mcpserver.Options{})
		stranger.refused("valid E2B_API_KEY", "create_sandbox")

		limited := newMCPAgent(h.Site, h.NewTeam("small", auth.Quota{Sandboxes: 2, LifetimeSeconds: 1000}), mcpserver.Options{})
		source := limited.create()
		h.Contains(limited.call("fork", "sandbox_id", source, "count", 3).text("note"), "Only 1 of 3 started")
		limited.refused("Lower timeout_seconds", "run", "sandbox_id", source, "command", "pwd", "timeout_seconds", 200)
		limited.refused("kill_sandbox", "fork", "sandbox_id", source)
	})
}

func TestMCPRefusesBadArguments(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		id := a.create()
		var readOnly, destructive []string
		for tool, err := range a.connection.Tools(h.T.Context(), nil) {
			h.Must(err)
			a.refused("surprise", tool.Name, "surprise", 1)
			if tool.Annotations.ReadOnlyHint {
				readOnly = append(readOnly, tool.Name)
			} else if *tool.Annotations.DestructiveHint {
				destructive = append(destructive, tool.Name)
			}
		}
		h.Equal(readOnly, []string{"diff", "history", "list_checkpoints", "list_sandboxes", "list_templates", "read_file"})
		h.Equal(destructive, []string{"delete_checkpoint", "kill_sandbox", "rollback", "run", "write_file"})
		a.refused("arguments are: sandbox_id, command, cwd, env, user, timeout_seconds.", "run", "sandbox_id", id, "command", "pwd", "timeout", 1)
		a.refused("minimum", "run", "sandbox_id", id, "command", "pwd", "timeout_seconds", 0)
		a.refused("maximum", "fork", "sandbox_id", id, "count", 17)
		a.refused("minimum", "list_sandboxes", "skip", -1)
		a.refused("pattern", "kill_sandbox", "sandbox_id", "../templates/base")
		a.refused("not base64", "write_file", "sandbox_id", id, "path", "/f", "content", "?", "encoding", "base64")
		a.refused("read whole", "read_file", "sandbox_id", id, "path", "/f", "encoding", "image", "offset", 1)
		h.Equal(len(a.text(true, "kill_sandbox", "sandbox_id", strings.Repeat("?", 100_000))) < 2000, true)
	})
}

func TestMCPBoundsItsResults(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		id := a.create()
		text := "start" + strings.Repeat("€\n", 5000) + "end"
		a.call("write_file", "sandbox_id", id, "path", "/text", "content", text)
		output := a.run(id, "cat /text")
		h.Equal([]any{output[:5], output[len(output)-3:], len(output) < 4200}, []any{"start", "end", true})

		var joined string
		for offset, more := 0.0, true; more; {
			part := a.call("read_file", "sandbox_id", id, "path", "/text", "offset", offset)
			h.Equal(len(part.text("content")) <= 4096, true)
			joined += part.text("content")
			offset, more = part["next_offset"].(float64)
		}
		h.Equal(joined, text)
		a.refused("smaller offset", "read_file", "sandbox_id", id, "path", "/text", "offset", len(text)+1)

		binary := base64.StdEncoding.EncodeToString([]byte("\x00\xff\x01"))
		a.call("write_file", "sandbox_id", id, "path", "/binary", "content", binary, "encoding", "base64")
		a.refused("not UTF-8", "read_file", "sandbox_id", id, "path", "/binary")
		a.refused("not a PNG", "read_file", "sandbox_id", id, "path", "/binary", "encoding", "image")
		h.Equal(a.call("read_file", "sandbox_id", id, "path", "/binary", "encoding", "base64").text("content"), binary)

		for n := range 100 {
			a.run(id, fmt.Sprintf("echo %d >/file%[1]d", n))
		}
		var paths []string
		for len(paths) < 102 {
			h.Equal(len(a.text(false, "diff", "sandbox_id", id, "patch", true, "skip", len(paths))) < 4300, true)
			page := a.call("diff", "sandbox_id", id, "patch", true, "skip", len(paths))
			h.Equal(page.text("total"), "102")
			paths = append(paths, page.column("items", "path")...)
		}
		h.Equal(len(slices.Compact(slices.Sorted(slices.Values(paths)))), 102)

		history := a.call("history", "sandbox_id", id, "last", 500)
		h.Contains(history.text("note"), "earlier entries")
		h.Equal(slices.Contains(history.column("entries", "what"), "echo 99 >/file99"), true)
	})
}

func TestMCPPassesOptionsOn(t *testing.T) {
	withMCP(t, mcpserver.Options{}, func(h *testkit.Host, a *mcpAgent) {
		id := a.create("cpus", 1, "memory_mib", 256, "offline", true)
		s := testkit.As[httpapi.Detail](h.Do("GET", "/sandboxes/"+id, nil).Expect(http.StatusOK))
		h.Equal([]any{s.CPUCount, s.MemoryMB, s.AllowInternetAccess}, []any{1, 256, false})
		result := a.call("run", "sandbox_id", id, "command", "whoami; pwd; echo $A", "user", "root", "cwd", "/srv", "env", map[string]string{"A": "b"})
		h.Equal(result.text("stdout"), "root\n/srv\nb\n")
	})
}
