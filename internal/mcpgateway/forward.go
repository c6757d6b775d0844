package mcpgateway

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// forward makes one request of a server. It is never repeated, since it may have had its effect.
func forward[P, R any](ctx context.Context, s *server, method func(*mcp.ClientSession, context.Context, P) (*R, error), params P) (*R, error) {
	session, err := s.await(ctx)
	if err != nil {
		return nil, internalError(err)
	}
	result, err := method(session, ctx, params)
	if refusal, ok := errors.AsType[*jsonrpc.Error](err); ok && !errors.Is(err, mcp.ErrConnectionClosed) {
		return nil, refusal
	} else if err != nil {
		return nil, internalError(fmt.Errorf("server %q did not answer: %w", s.Name, err))
	}
	return result, nil
}

func internalError(err error) error {
	return &jsonrpc.Error{Code: jsonrpc.CodeInternalError, Message: err.Error()}
}

// passable is a message's metadata without the keys that describe one connection.
func passable(meta mcp.Meta) mcp.Meta {
	meta = maps.Clone(meta)
	maps.DeleteFunc(meta, func(key string, _ any) bool { return strings.HasPrefix(key, "io.modelcontextprotocol/") })
	return meta
}

func (s *server) toolHandler(name string) mcp.ToolHandler {
	return func(ctx context.Context, r *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		params := &mcp.CallToolParams{Meta: passable(r.Params.Meta), Name: name}
		if len(r.Params.Arguments) > 0 {
			params.Arguments = r.Params.Arguments
		}
		if theirs := r.Params.GetProgressToken(); theirs != nil {
			// Two clients may choose the same token.
			ours := rand.Text()
			params.SetProgressToken(ours)
			s.watchers.Store(ours, func(p *mcp.ProgressNotificationParams) {
				progress := &mcp.ProgressNotificationParams{ProgressToken: theirs, Progress: p.Progress, Total: p.Total, Message: p.Message}
				_ = r.Session.NotifyProgress(ctx, progress) // the client may have left
			})
			defer s.watchers.Delete(ours)
		}
		result, err := forward(ctx, s, (*mcp.ClientSession).CallTool, params)
		if err != nil {
			return nil, err
		}
		return &mcp.CallToolResult{Meta: passable(result.Meta), Content: result.Content, StructuredContent: result.StructuredContent, IsError: result.IsError}, nil
	}
}

func (s *server) promptHandler(name string) mcp.PromptHandler {
	return func(ctx context.Context, r *mcp.GetPromptRequest) (*mcp.GetPromptResult, error) {
		result, err := forward(ctx, s, (*mcp.ClientSession).GetPrompt, &mcp.GetPromptParams{Name: name, Arguments: r.Params.Arguments})
		if err != nil {
			return nil, err
		}
		return &mcp.GetPromptResult{Meta: passable(result.Meta), Description: result.Description, Messages: result.Messages}, nil
	}
}

func (s *server) resourceHandler(prefix string) mcp.ResourceHandler {
	return func(ctx context.Context, r *mcp.ReadResourceRequest) (*mcp.ReadResourceResult, error) {
		uri := strings.TrimPrefix(r.Params.URI, prefix)
		result, err := forward(ctx, s, (*mcp.ClientSession).ReadResource, &mcp.ReadResourceParams{URI: uri})
		if err != nil {
			return nil, err
		}
		// The library may keep the server's result for the next reader.
		renamed := &mcp.ReadResourceResult{Meta: passable(result.Meta), Contents: []*mcp.ResourceContents{}}
		for _, original := range result.Contents {
			if original == nil {
				continue
			}
			content := *original
			if content.URI == uri {
				content.URI = r.Params.URI
			}
			renamed.Contents = append(renamed.Contents, &content)
		}
		return renamed, nil
	}
}
