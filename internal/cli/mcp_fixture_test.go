package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"agentenv/internal/guest/envd"
	"agentenv/internal/mcpserver"
	"agentenv/internal/testkit"
)

// mcpAgent is a client of an MCP server, which calls a host on fake VMs.
type mcpAgent struct {
	*testkit.Site
	api        *testkit.Client
	connection *mcp.ClientSession
	// signal does to the server what SIGTERM does.
	signal func()
	// wait returns once the server has ended.
	wait              func() error
	signals, progress atomic.Int32
}

func (a *mcpAgent) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Path == envd.ProcessSendSignal {
		a.signals.Add(1)
	}
	return a.api.RoundTrip(req)
}

func newMCPAgent(site *testkit.Site, api *testkit.Client, o mcpserver.Options) *mcpAgent {
	a := &mcpAgent{Site: site, api: api}
	o.Template, o.Idle, o.MaxOutput = "base", cmp.Or(o.Idle, 15*time.Minute), 4096
	ours, theirs := mcp.NewInMemoryTransports()
	ctx, cancel := context.WithCancel(site.T.Context())
	ended := make(chan error, 1)
	go func() {
		ended <- mcpserver.Serve(ctx, mcpBackend{&client{http: &http.Client{Transport: a}, base: "http://api.test"}}, theirs, o)
	}()
	a.signal, a.wait = cancel, sync.OnceValue(func() error { return <-ended })
	var err error
	a.connection, err = mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		ProgressNotificationHandler: func(context.Context, *mcp.ProgressNotificationClientRequest) { a.progress.Add(1) },
	}).Connect(site.T.Context(), ours, nil)
	site.Must(err)
	site.T.Cleanup(func() { _ = a.leave() })
	return a
}

func (a *mcpAgent) leave() error {
	_ = a.connection.Close()
	return a.wait()
}

// mcpCall takes arguments as pairs of a name and a value.
func mcpCall(tool string, pairs ...any) *mcp.CallToolParams {
	arguments := map[string]any{}
	for i := 0; i < len(pairs); i += 2 {
		arguments[pairs[i].(string)] = pairs[i+1]
	}
	return &mcp.CallToolParams{Name: tool, Arguments: arguments}
}

func (a *mcpAgent) text(wantError bool, tool string, pairs ...any) string {
	a.T.Helper()
	result, err := a.connection.CallTool(a.T.Context(), mcpCall(tool, pairs...))
	a.Must(err)
	text := result.Content[0].(*mcp.TextContent).Text
	if result.IsError != wantError {
		a.T.Fatalf("%s %.200v: got %s", tool, pairs, text)
	}
	return text
}

// mcpResult is a result, or an item in one.
type mcpResult map[string]any

func (r mcpResult) text(key string) string { return fmt.Sprint(r[key]) }

// column returns one field of each item in a list.
func (r mcpResult) column(list, key string) (values []string) {
	for _, item := range r[list].([]any) {
		values = append(values, mcpResult(item.(map[string]any)).text(key))
	}
	return values
}

func (a *mcpAgent) call(tool string, pairs ...any) (result mcpResult) {
	a.T.Helper()
	a.Must(json.Unmarshal([]byte(a.text(false, tool, pairs...)), &result))
	return result
}

func (a *mcpAgent) refused(words, tool string, pairs ...any) {
	a.T.Helper()
	a.Contains(a.text(true, tool, pairs...), words)
}

func (a *mcpAgent) create(pairs ...any) string {
	a.T.Helper()
	return a.call("create_sandbox", pairs...).text("sandbox_id")
}

func (a *mcpAgent) run(id, script string) string {
	a.T.Helper()
	return a.call("run", "sandbox_id", id, "command", script).text("stdout")
}

func (a *mcpAgent) checkpoint(id string) string {
	a.T.Helper()
	return a.call("checkpoint", "sandbox_id", id).text("checkpoint_id")
}

func (a *mcpAgent) fork(id string) string {
	a.T.Helper()
	return a.call("fork", "sandbox_id", id)["sandbox_ids"].([]any)[0].(string)
}
