package mcpserver

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"agentenv/internal/pace"
)

// progressEvery is well within the minute after which many clients give up on a silent call.
const progressEvery = 10 * time.Second

// effect is what a tool does to sandboxes, by which a client decides whether to ask its user.
type effect int

const (
	reads effect = iota
	adds
	// replaces can lose data, but does no more harm when it is repeated.
	replaces
	// anything can also reach the network.
	anything
)

func (e effect) annotations(title string) *mcp.ToolAnnotations {
	return &mcp.ToolAnnotations{
		Title: title, ReadOnlyHint: e == reads, DestructiveHint: new(e >= replaces), IdempotentHint: e == reads || e == replaces, OpenWorldHint: new(e == anything),
	}
}

// tool describes one. Its schemas come from its handler's types.
type tool struct {
	name, title, description string
	effect                   effect
	// rules narrow the arguments that they name.
	rules rules
}

type rules map[string]func(*jsonschema.Schema)

func between(least, most, fallback int64) func(*jsonschema.Schema) {
	return func(s *jsonschema.Schema) {
		s.Minimum, s.Maximum, s.Default = new(float64(least)), new(float64(most)), json.RawMessage(fmt.Sprint(fallback))
	}
}

func atLeast(least int) func(*jsonschema.Schema) {
	return func(s *jsonschema.Schema) { s.Minimum = new(float64(least)) }
}

// oneOf makes its first value the default.
func oneOf(values ...any) func(*jsonschema.Schema) {
	return func(s *jsonschema.Schema) { s.Enum, s.Default = values, json.RawMessage(asJSON(values[0])) }
}

func notEmpty(s *jsonschema.Schema) { s.MinLength = new(1) }

// sandboxIDPattern keeps an ID from naming another route.
const sandboxIDPattern = "^[a-z0-9]+$"

// target is the argument of every tool that works on one sandbox.
type target struct {
	SandboxID string `json:"sandbox_id" jsonschema:"from create_sandbox, fork or list_sandboxes"`
}

// attachment is a result with content that is not text.
type attachment interface{ attached() []mcp.Content }

// toolbox gives all tools the same treatment of arguments, results, errors and cancellation.
type toolbox struct {
	protocol *mcp.Server
	// arguments has their names for each tool.
	arguments map[string][]string
	used      atomic.Bool
}

// newToolbox returns one whose calls are cancelled at the end of life. The SDK would wait for them.
func newToolbox(life context.Context, protocol *mcp.Server) *toolbox {
	box := &toolbox{protocol: protocol, arguments: map[string][]string{}}
	protocol.AddReceivingMiddleware(func(next mcp.MethodHandler) mcp.MethodHandler {
		return func(ctx context.Context, method string, req mcp.Request) (mcp.Result, error) {
			call, isCall := req.(*mcp.CallToolRequest)
			if !isCall || call.Params == nil {
				return next(ctx, method, req)
			}
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(life, cancel)()
			go reportProgress(ctx, call)
			result, err := next(ctx, method, req)
			if result, ok := result.(*mcp.CallToolResult); ok && result != nil && result.GetError() != nil {
				result.Content = []mcp.Content{&mcp.TextContent{Text: box.describeFailure(call.Params.Name, result.GetError())}}
			}
			return result, err
		}
	})
	return box
}

// failure is the error of a handler. Any other is the SDK's refusal of the arguments.
type failure struct{ error }

func (b *toolbox) describeFailure(name string, err error) string {
	if f, ok := errors.AsType[failure](err); ok {
		return explain(f.error)
	}
	return explain(advise(err, fmt.Sprintf("Nothing was done. Call again by the schema of %s, whose arguments are: %s.", name, strings.Join(b.arguments[name], ", "))))
}

func reportProgress(ctx context.Context, call *mcp.CallToolRequest) {
	token := call.Params.GetProgressToken()
	for waited := progressEvery; token != nil && pace.Sleep(ctx, progressEvery); waited += progressEvery {
		// The call itself notices a client that has left.
		_ = call.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: token, Progress: waited.Seconds(), Message: "running for " + waited.String()})
	}
}

func add[In, Out any](b *toolbox, t tool, handle func(context.Context, In) (Out, error)) {
	schema, err := jsonschema.For[In](nil)
	if err != nil {
		panic(err)
	}
	for name, rule := range t.rules {
		rule(schema.Properties[name])
	}
	if id := schema.Properties["sandbox_id"]; id != nil {
		id.Pattern = sandboxIDPattern
	}
	b.arguments[t.name] = schema.PropertyOrder
	described := &mcp.Tool{Name: t.name, Title: t.title, Description: t.description, InputSchema: schema, Annotations: t.effect.annotations(t.title)}
	mcp.AddTool(b.protocol, described, func(ctx context.Context, _ *mcp.CallToolRequest, in In) (*mcp.CallToolResult, Out, error) {
		b.used.Store(true)
		out, err := handle(ctx, in)
		if err != nil {
			return nil, out, failure{err}
		}
		content := []mcp.Content{&mcp.TextContent{Text: asJSON(out)}}
		if more, ok := any(out).(attachment); ok {
			content = append(content, more.attached()...)
		}
		return &mcp.CallToolResult{Content: content}, out, nil
	})
}

// asJSON leaves <, > and & as they are, since a model reads it.
func asJSON(value any) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // results are plain data
	return strings.TrimSuffix(text.String(), "\n")
}
