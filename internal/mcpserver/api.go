package mcpserver

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
)

// callLimit bounds one call of the API. The longest are a diff, and a create that has to pull its image.
const callLimit = 15 * time.Minute

// Backend is a client of the API. A refusal is an *httpapi.Error.
type Backend interface {
	// Call sends in as JSON, and decodes the answer into out. Either may be nil.
	Call(ctx context.Context, method, path string, in, out any) (http.Header, error)
	// Guest returns a client of a sandbox's agent, which adds header to each request.
	Guest(sandbox httpapi.Connection, header http.Header) Guest
}

// Guest is a client of a sandbox's agent.
type Guest interface {
	// Send returns an answer that is a success.
	Send(ctx context.Context, method, path string, body io.Reader) (*http.Response, error)
	Processes() *envd.Client
}

type api struct{ Backend }

func (a api) do(ctx context.Context, method, path string, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	_, err := a.Call(ctx, method, path, in, out)
	return err
}

func (a api) kill(ctx context.Context, id string) error {
	return a.do(ctx, http.MethodDelete, sandboxPath(id, ""), nil, nil)
}

func (a api) deleteSnapshot(ctx context.Context, id string) error {
	return a.do(ctx, http.MethodDelete, "/templates/"+url.PathEscape(id), nil, nil)
}

// list follows a list through its pages.
func list[Item any](ctx context.Context, a api, path string, query url.Values) (all []Item, err error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	for {
		var page []Item
		header, err := a.Call(ctx, http.MethodGet, path+"?"+query.Encode(), nil, &page)
		all = append(all, page...)
		next := header.Get("X-Next-Token")
		if next == "" || err != nil {
			return all, err
		}
		query.Set("nextToken", next)
	}
}

func sandboxPath(id, rest string) string { return "/sandboxes/" + url.PathEscape(id) + rest }

func seconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

// statusOf returns the status of a refusal, and 0 for any other error.
func statusOf(err error) int {
	if refusal, ok := errors.AsType[*httpapi.Error](err); ok {
		return refusal.Code
	}
	return 0
}
