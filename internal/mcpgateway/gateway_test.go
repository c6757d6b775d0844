package mcpgateway

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

func (f *fixture) statusText() string {
	var text strings.Builder
	if err := f.Status(f.t.Context(), &text); err != nil {
		return err.Error()
	}
	return text.String()
}

func TestServersAreOfferedAsOneInOldAndNewProtocols(t *testing.T) {
	f := newFixture(t)
	f.start(object{"First.one": command("a"), "second": command("modern")})
	for _, protocol := range []string{"2025-03-26", "2025-11-25", "2026-07-28"} {
		c := must(f.connect(testToken, protocol))
		equal(t, c.InitializeResult().ProtocolVersion, protocol)
		equal(t, c.tools(), "first-one_do first-one_echo only_a only_modern second_do second_echo")
		equal(t, c.call("second_echo", object{"n": int64(1<<62 + 1)}), `modern {"n":4611686018427387905}`)
		equal(t, c.call("only_a", object{}), "a {}")
		contains(t, c.call("echo", nil), "unknown tool")

		prompt := must(c.GetPrompt(t.Context(), &mcp.GetPromptParams{Name: "first-one_greet", Arguments: map[string]string{"who": "you"}}))
		equal(t, prompt.Messages[0].Content.(*mcp.TextContent).Text, "a greets you")
		for uri, want := range map[string]string{"second+note://about": "modern has note://about", "page://a/7": "a has page://a/7"} {
			content := must(c.ReadResource(t.Context(), &mcp.ReadResourceParams{URI: uri})).Contents[0]
			equal(t, content.URI+" "+content.Text, uri+" "+want)
		}
		_, err := c.CallTool(t.Context(), &mcp.CallToolParams{Name: "second_do", Arguments: object{"what": "refuse"}})
		if refusal, ok := errors.AsType[*jsonrpc.Error](err); !ok || refusal.Code != 42 {
			t.Errorf("the server's own error became %v", err)
		}
	}
}

func TestNamesFollowAServersList(t *testing.T) {
	c := newFixture(t).start(object{"a": command("a"), "b": command("b")})
	c.call("b_do", object{"what": "add", "with": "a_echo"})
	eventually(t, c.tools, "a_a_echo a_do a_echo b_do b_echo only_a only_b")
	equal(t, c.call("a_echo", object{})+c.call("a_a_echo", object{}), "b {}a {}")
	c.call("b_do", object{"what": "remove", "with": "echo"})
	eventually(t, c.tools, "a_do a_echo b_do echo only_a only_b")
	equal(t, c.call("echo", object{}), "a {}")
}

func TestAMalformedToolSpoilsNoOther(t *testing.T) {
	f := newFixture(t)
	const script = `read -r _; echo '{"jsonrpc":"2.0","id":1,"result":{"protocolVersion":"2024-11-05","capabilities":{"tools":{}}}}'; read -r _; read -r _
echo '{"jsonrpc":"2.0","id":2,"result":{"tools":[{"name":"bad"},{"name":"good","inputSchema":{"type":"object"}}]}}'; read -r _`
	equal(t, f.start(object{"a": object{"command": "sh", "args": []string{"-c", script}}}).tools(), "good")
	contains(t, f.logText(), "a has something malformed")
}

func TestProgressReachesTheClientAndCancellationTheServer(t *testing.T) {
	f := newFixture(t)
	c := f.start(object{"a": command("a")})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		_, _ = c.CallTool(ctx, &mcp.CallToolParams{Name: "do", Arguments: object{"what": "work"}, Meta: mcp.Meta{"progressToken": "mine"}})
	}()
	progress := <-c.progress
	equal(t, progress.ProgressToken.(string)+" "+progress.Message, "mine halfway")
	cancel()
	eventually(t, f.logText, "a: the work was canceled")
}

func TestAServerThatDiesIsRestarted(t *testing.T) {
	f := newFixture(t)
	c := f.start(object{"a": command("a")})
	contains(t, c.call("do", object{"what": "die"}), `server "a" did not answer`)
	eventually(t, f.logText, "it ended with exit status 3")
	equal(t, c.call("echo", object{}), "a {}")
	equal(t, f.statusText(), "a: running, started 2 times\n")
}

func TestCredentialsReachOnlyTheirServer(t *testing.T) {
	f := newFixture(t, "SHARED=by all")
	a := command("a")
	a["envs"] = object{"KEY": "first line\nsecond line"}
	c := f.start(object{"a": a, "b": command("b")})
	getenv := func(server, name string) string { return c.call(server+"_do", object{"what": "getenv", "with": name}) }
	equal(t, getenv("a", "KEY"), "first line\nsecond line")
	equal(t, getenv("b", "SHARED"), "by all")
	equal(t, getenv("b", "KEY")+getenv("a", tokenVariable), "")
	contains(t, f.logText(), "a: a banner, with the key [hidden]\n")
	if strings.Contains(f.logText(), "second line") {
		t.Errorf("the log has a secret: %s", f.logText())
	}
	equal(t, string(must(os.ReadFile(filepath.Join(f.configDir, tokenFile)))), testToken)
	for _, file := range []string{tokenFile, planFile} {
		equal(t, must(os.Stat(filepath.Join(f.configDir, file))).Mode().String(), "-rw-------")
	}
	for _, token := range []string{"", "another"} {
		_, err := f.connect(token, "")
		contains(t, err, "Unauthorized")
	}
}

func TestAContainersVariablesAreNotInItsArguments(t *testing.T) {
	s := spec{Name: "a", Image: "mine", Args: []string{"--flag"}, Env: map[string]string{"HOME": "/hunter2", "PEM": "hunter2\nmore"}}
	r := newRunner(s, t.TempDir(), []string{"PATH=" + t.TempDir()}, io.Discard) // with no Docker to find
	if err := os.MkdirAll(r.home, 0o755); err != nil {
		t.Fatal(err)
	}
	contains(t, must(r.dockerRun(t.Context())), "--env-file="+r.home+"/env --env=PEM mine --flag]")
	equal(t, string(must(os.ReadFile(r.home+"/env"))), "HOME=/hunter2\n")
	equal(t, strings.Join(r.command(t.Context(), "/", "docker").Env[1:], " "), "PEM=hunter2\nmore")
}

func TestAFailedLaunchSaysWhyAndLeavesNothing(t *testing.T) {
	for want, server := range map[string]object{
		"no-such-program: not found":                  {"command": "no-such-program"},
		"exit status 4":                               {"command": "sh", "args": []string{"-c", "exit 4"}},
		"\n  bad key [hidden]":                        {"command": "sh", "args": []string{"-c", `printf "bad key $KEY" >&2`}, "envs": object{"KEY": "hunter2"}},
		"installCmd failed: exit status 5\n  no luck": {"command": "cat", "installCmd": "echo no luck; exit 5"},
		"a message over the limit of 16 MiB":          {"command": "cat", "args": []string{"/dev/zero"}},
	} {
		f := newFixture(t)
		err := f.launch(object{"good": command("a"), "bad": server})
		contains(t, err, `server "bad" did not start: `)
		contains(t, err, want)
		contains(t, f.statusText(), "has not been launched")
		_, err = f.connect(testToken, "")
		contains(t, err, "connection refused")
	}
	f := newFixture(t, tokenVariable+"=")
	contains(t, f.launch(object{}), tokenVariable+" must have the token")
}

func TestALaunchDoesNotOutwaitASlowServerButRequestsDo(t *testing.T) {
	for _, outcome := range []string{"true", "false"} {
		f := newFixture(t)
		f.patience = time.Second
		gate := filepath.Join(t.TempDir(), "gate")
		slow := command("a")
		slow["installCmd"], slow["envs"] = `until [ -e "$GATE" ]; do sleep 0.05; done; `+outcome, object{"GATE": gate}
		c := f.start(object{"a": slow})
		contains(t, f.logText(), "Still starting: a.")
		equal(t, f.statusText(), "a: starting\n")
		time.AfterFunc(100*time.Millisecond, func() { must(os.Create(gate)).Close() })
		if outcome == "true" {
			equal(t, c.tools(), "do echo only_a")
			continue
		}
		_, err := c.ListTools(t.Context(), nil)
		contains(t, err, `server "a" did not start: installCmd failed`)
		contains(t, f.statusText(), "a: down: installCmd failed")
	}
}

func TestARepositoryIsClonedAndInstalledOnceAndALaunchReplacesTheLast(t *testing.T) {
	github := t.TempDir()
	const script = `git init -q acme/tool && cd acme/tool && echo 'exec "$SELF" serve-as "$(cat built)"' >run.sh && git add . &&
git -c user.name=Test -c user.email=test@example.com commit -qm Start`
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
	cmd.Dir = github
	must(cmd.Output())
	f := newFixture(t, "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+github+"/.insteadOf", "GIT_CONFIG_VALUE_0=https://github.com/")
	contains(t, f.Pull(t.Context(), []string{"github/acme/tool", "github/acme/missing"}), `server "github/acme/missing": git clone failed`)
	if err := os.RemoveAll(github); err != nil {
		t.Fatal(err)
	}
	config := object{"github/acme/tool": object{"runCmd": "sh run.sh", "installCmd": "printf x >>built", "envs": object{"SELF": os.Args[0]}}}
	c := f.start(config)
	equal(t, c.tools(), "do echo only_x")

	config["b"] = command("b")
	f.start(config)
	equal(t, c.tools(), "b_do b_echo github-acme-tool_do github-acme-tool_echo only_b only_x")
}
