package mcpgateway

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

const testToken = "the-token"

// TestMain makes the test's program an MCP server when it is given the argument "serve-as" and a name.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "serve-as" {
		serveAs(os.Args[2])
		return
	}
	os.Exit(m.Run())
}

func serveAs(name string) {
	fmt.Println("a banner, with the key", os.Getenv("KEY"))
	var options mcp.ServerOptions
	if name == "modern" {
		options.SupportedProtocolVersions = []string{"2026-07-28"}
	}
	s := mcp.NewServer(&mcp.Implementation{Name: name}, &options)
	tool := func(name string, do func(context.Context, *mcp.CallToolRequest) (string, error)) {
		s.AddTool(&mcp.Tool{Name: name, InputSchema: map[string]any{"type": "object"}}, func(ctx context.Context, r *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			text, err := do(ctx, r)
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}, err
		})
	}
	echo := func(_ context.Context, r *mcp.CallToolRequest) (string, error) {
		arguments, err := json.Marshal(r.Params.Arguments)
		return name + " " + string(arguments), err
	}
	tool("echo", echo)
	tool("only_"+name, echo)
	tool("do", func(ctx context.Context, r *mcp.CallToolRequest) (string, error) {
		var asked struct{ What, With string }
		err := json.Unmarshal(r.Params.Arguments, &asked)
		switch asked.What {
		case "getenv":
			return os.Getenv(asked.With), nil
		case "add":
			tool(asked.With, echo)
		case "remove":
			s.RemoveTools(asked.With)
		case "die":
			os.Exit(3)
		case "refuse":
			err = &jsonrpc.Error{Code: 42, Message: "refused"}
		case "work":
			err = r.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: r.Params.GetProgressToken(), Message: "halfway"})
			<-ctx.Done()
			fmt.Fprintln(os.Stderr, "the work was canceled")
		}
		return "", err
	})
	s.AddPrompt(&mcp.Prompt{Name: "greet"}, func(_ context.Context, r *mcp.GetPromptRequest) (*mcp.GetPromptResult, error) {
		return &mcp.GetPromptResult{Messages: []*mcp.PromptMessage{{Role: "user", Content: &mcp.TextContent{Text: name + " greets " + r.Params.Arguments["who"]}}}}, nil
	})
	read := func(_ context.Context, r *mcp.ReadResourceRequest) (*mcp.ReadResourceResult, error) {
		return &mcp.ReadResourceResult{Contents: []*mcp.ResourceContents{{URI: r.Params.URI, Text: name + " has " + r.Params.URI}}}, nil
	}
	s.AddResource(&mcp.Resource{Name: "about", URI: "note://about"}, read)
	s.AddResourceTemplate(&mcp.ResourceTemplate{Name: "page", URITemplate: "page://" + name + "/{number}"}, read)
	_ = s.Run(context.Background(), &mcp.StdioTransport{})
}

type object = map[string]any

// command is the config of a server that serveAs runs.
func command(name string) object {
	return object{"command": os.Args[0], "args": []string{"serve-as", name}}
}

// fixture is a gateway whose daemon runs in the test's process.
type fixture struct {
	*Gateway
	t      *testing.T
	mu     sync.Mutex
	logged strings.Builder
}

func (f *fixture) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.logged.Write(p)
}

func (f *fixture) logText() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.logged.String()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newFixture(t *testing.T, env ...string) *fixture {
	free := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	free.Close()
	f := &fixture{t: t}
	stop := func() {}
	f.Gateway = &Gateway{
		configDir: t.TempDir(), workDir: t.TempDir(), address: free.Addr().String(), log: f, patience: time.Minute,
		env: append(env, tokenVariable+"="+testToken, "PATH="+os.Getenv("PATH")),
		service: func(_ context.Context, verb string) error {
			if stop(); verb == "stop" {
				return nil
			}
			ctx, cancel := context.WithCancel(t.Context())
			var daemon sync.WaitGroup
			daemon.Go(func() {
				if err := f.Serve(ctx); err != nil {
					t.Error(err)
				}
			})
			stop = func() { cancel(); daemon.Wait() }
			return nil
		},
	}
	t.Cleanup(func() { stop() })
	return f
}

func (f *fixture) launch(config object) error {
	return f.Launch(f.t.Context(), string(must(json.Marshal(config))))
}

type bearer string

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(b))
	return http.DefaultTransport.RoundTrip(r)
}

type client struct {
	*mcp.ClientSession
	t        *testing.T
	progress chan *mcp.ProgressNotificationParams
}

func (f *fixture) connect(token, protocol string) (*client, error) {
	c := &client{t: f.t, progress: make(chan *mcp.ProgressNotificationParams, 1)}
	options := &mcp.ClientOptions{ProgressNotificationHandler: func(_ context.Context, r *mcp.ProgressNotificationClientRequest) { c.progress <- r.Params }}
	transport := &mcp.StreamableClientTransport{Endpoint: "http://" + f.address + "/mcp", HTTPClient: &http.Client{Transport: bearer(token)}}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, options).Connect(f.t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: protocol})
	if c.ClientSession = session; err == nil {
		f.t.Cleanup(func() { session.Close() })
	}
	return c, err
}

// start launches a config and connects.
func (f *fixture) start(config object) *client {
	f.t.Helper()
	if err := f.launch(config); err != nil {
		f.t.Fatal(err)
	}
	return must(f.connect(testToken, ""))
}

func (c *client) tools() string {
	var names []string
	for _, tool := range must(c.ListTools(c.t.Context(), nil)).Tools {
		names = append(names, tool.Name)
	}
	return strings.Join(names, " ")
}

// call returns the tool's text, or the error's.
func (c *client) call(tool string, arguments object) string {
	result, err := c.CallTool(c.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: arguments})
	if err != nil {
		return "error: " + err.Error()
	}
	return result.Content[0].(*mcp.TextContent).Text
}

func equal(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func contains(t *testing.T, got any, want string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(got), want) {
		t.Errorf("got %q, want it to have %q", fmt.Sprint(got), want)
	}
}

func eventually(t *testing.T, probe func() string, want string) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !strings.Contains(probe(), want); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("got %q, want it to have %q", probe(), want)
		}
	}
}
