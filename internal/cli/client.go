package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"

	"agentenv/httpapi"
	"agentenv/internal/daemon"
	"agentenv/internal/guest/envd"
	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
)

// client calls a server.
type client struct {
	http      *http.Client
	base, key string
	// header is added to each request.
	header http.Header
	// outside is set in a client of a sandbox's agent, and is the client of the API.
	outside *client
}

// admin returns a client of this host's server.
func (a *app) admin() *client {
	return &client{http: &http.Client{Transport: localrpc.Transport(a.settings.Socket(daemon.AdminRole))}, base: "http://localhost"}
}

// api returns a client of the server that the SDKs' variables name, or else of this host's.
func (a *app) api() *client {
	if base := os.Getenv("E2B_API_URL"); base != "" {
		return &client{http: http.DefaultClient, base: strings.TrimSuffix(base, "/"), key: os.Getenv("E2B_API_KEY")}
	}
	if domain, key := os.Getenv("E2B_DOMAIN"), os.Getenv("E2B_API_KEY"); domain != "" && key != "" && !strings.HasPrefix(domain, "localhost") {
		return &client{http: http.DefaultClient, base: "https://api." + domain, key: key}
	}
	return a.admin()
}

// call sends in, as it is if it is a reader and else as JSON, and decodes the answer into out. Either may be nil.
func (c *client) call(ctx context.Context, method, path string, in, out any) (http.Header, error) {
	resp, err := c.send(ctx, method, path, in)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if out != nil {
		err = json.NewDecoder(resp.Body).Decode(out)
	}
	return resp.Header, err
}

// send returns an answer that is a success, whose body the caller must close.
func (c *client) send(ctx context.Context, method, path string, in any) (*http.Response, error) {
	body, isStream := in.(io.Reader)
	if !isStream && in != nil {
		data, err := json.Marshal(in)
		if err != nil {
			return nil, err
		}
		body = bytes.NewReader(data)
	}
	req, err := http.NewRequestWithContext(ctx, method, c.base+path, body)
	if err != nil {
		return nil, err
	}
	if section, ok := in.(*io.SectionReader); ok {
		req.ContentLength = section.Size()
	}
	maps.Copy(req.Header, c.header)
	if c.key != "" {
		req.Header.Set("X-API-Key", c.key)
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, explainConnection(err)
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		defer resp.Body.Close()
		refusal := &httpapi.Error{Code: resp.StatusCode}
		_ = json.NewDecoder(resp.Body).Decode(refusal) // something else may have answered
		refusal.Message = cmp.Or(refusal.Message, c.base+" answered "+resp.Status)
		return nil, refusal
	}
	return resp, nil
}

var errNoServer = errors.New("no server is running; start one with systemctl start agentenv.socket, or agentenv serve")

func explainConnection(err error) error {
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	if _, ofFile := errors.AsType[*fs.PathError](err); ofFile { // from reading what was being sent
		return err
	}
	switch {
	case errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w (%w)", errNoServer, err)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%w; run this with sudo", err)
	}
	return err
}

func post[Out any](ctx context.Context, c *client, path string, in any) (out Out, err error) {
	_, err = c.call(ctx, http.MethodPost, path, in, &out)
	return out, err
}

func get[Out any](ctx context.Context, c *client, path string) (out Out, err error) {
	_, err = c.call(ctx, http.MethodGet, path, nil, &out)
	return out, err
}

// do is for calls without an answer.
func (c *client) do(ctx context.Context, method, path string, in any) error {
	_, err := c.call(ctx, method, path, in, nil)
	return err
}

// getAll follows a list through its pages.
func getAll[Item any](ctx context.Context, c *client, path string, query url.Values) ([]Item, error) {
	all := []Item{}
	for {
		var page []Item
		header, err := c.call(ctx, http.MethodGet, path+"?"+query.Encode(), nil, &page)
		all = append(all, page...)
		if query.Set("nextToken", header.Get("X-Next-Token")); query.Get("nextToken") == "" || err != nil {
			return all, err
		}
	}
}

// inside returns a client of a sandbox's agent.
func (c *client) inside(id, token string) *client {
	return &client{http: c.http, base: c.base, outside: c, header: http.Header{httpapi.SandboxHeader: {id}, httpapi.TokenHeader: {token}}}
}

// enter is inside for a sandbox that is known by its ID alone.
func (c *client) enter(ctx context.Context, id string) (*client, error) {
	s, err := get[httpapi.Detail](ctx, c, sandboxPath(id, ""))
	if err == nil && s.State == sandbox.Paused && !s.Lifecycle.AutoResume {
		err = fmt.Errorf("sandbox %[1]s is paused; run agentenv resume %[1]s", id)
	}
	return c.inside(id, s.EnvdAccessToken), err
}

func (c *client) processes() *envd.Client { return envd.NewClient(c.http, c.base, c.header) }
