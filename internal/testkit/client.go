package testkit

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/build"
)

// Object is the body of a request.
type Object = map[string]any

// Client calls a host's API as the SDKs do.
type Client struct {
	host *Host
	// key is empty for the local socket.
	key    string
	header http.Header
}

// WithKey returns a client of the public socket.
func (h *Host) WithKey(key string) *Client { return &Client{host: h, key: key} }

// NewKey makes a key for a team that exists.
func (h *Host) NewKey(team string, role auth.Role) string {
	h.T.Helper()
	return As[httpapi.NewKey](h.Do("POST", "/api-keys", Object{"team": team, "role": role}).Expect(http.StatusCreated)).Secret
}

// NewTeam makes a team, and returns a client that is a member of it.
func (h *Host) NewTeam(name string, quota auth.Quota) *Client {
	h.T.Helper()
	h.Do("POST", "/teams", auth.Team{Name: name, Quota: quota}).Expect(http.StatusCreated)
	return h.WithKey(h.NewKey(name, auth.Member))
}

// Through returns a client with the same key for another host.
func (c *Client) Through(h *Host) *Client { return &Client{h, c.key, c.header} }

// With returns a client that adds headers, given as pairs of a name and a value.
func (c *Client) With(pairs ...string) *Client {
	header := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		header.Set(pair[0], pair[1])
	}
	return &Client{c.host, c.key, header}
}

// Reply is an answer. If none came, its Status is 0 and its Body says why.
type Reply struct {
	Status int
	Header http.Header
	Body   string
	t      testing.TB
}

// Expect ends the test unless the answer has a status, and its body some words.
func (r Reply) Expect(status int, words ...string) Reply {
	r.t.Helper()
	if r.Status != status || slices.ContainsFunc(words, func(part string) bool { return !strings.Contains(r.Body, part) }) {
		r.t.Fatalf("got %d %s, want %d %q", r.Status, r.Body, status, words)
	}
	return r
}

// As decodes an answer.
func As[T any](r Reply) (value T) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.Body), &value); err != nil {
		r.t.Fatalf("%d %s: %v", r.Status, r.Body, err)
	}
	return value
}

func (c *Client) http() *http.Client {
	p := c.host.current.Load()
	if c.key == "" {
		return p.admin.Client()
	}
	return p.public.Client()
}

// Do makes one request. A body that is a string is sent as it is, and any other as JSON.
func (c *Client) Do(method, path string, body any) Reply {
	return c.DoContext(c.host.T.Context(), method, path, body)
}

// DoContext is Do for a client that may leave.
func (c *Client) DoContext(ctx context.Context, method, path string, body any) Reply {
	text, isText := body.(string)
	if !isText && body != nil {
		text = asJSON(body)
	}
	t := c.host.T
	req, err := http.NewRequestWithContext(ctx, method, "http://api.test"+path, strings.NewReader(text))
	if err != nil {
		return Reply{Body: err.Error(), t: t}
	}
	req.Header.Set("X-API-Key", c.key)
	maps.Copy(req.Header, c.header)
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	return send(t, c.http(), req)
}

func send(t testing.TB, client *http.Client, req *http.Request) Reply {
	resp, err := client.Do(req)
	if err != nil {
		return Reply{Body: err.Error(), t: t}
	}
	defer resp.Body.Close()
	content, err := io.ReadAll(resp.Body)
	if err != nil {
		return Reply{Body: err.Error(), t: t}
	}
	return Reply{resp.StatusCode, resp.Header, string(content), t}
}

// TryCreate asks for a sandbox of base that lasts an hour, unless the options say otherwise.
func (c *Client) TryCreate(options ...Object) Reply {
	body := Object{"templateID": "base", "timeout": 3600}
	for _, more := range options {
		maps.Copy(body, more)
	}
	return c.Do("POST", "/v2/sandboxes", body)
}

// Create is TryCreate that must succeed.
func (c *Client) Create(options ...Object) *Sandbox {
	c.host.T.Helper()
	return c.Sandbox(As[httpapi.Connection](c.TryCreate(options...).Expect(http.StatusCreated)))
}

// Sandbox returns a handle on a sandbox that exists.
func (c *Client) Sandbox(connection httpapi.Connection) *Sandbox {
	return &Sandbox{ID: connection.SandboxID, Connection: connection, client: c}
}

// List returns the sandboxes that a query selects.
func (c *Client) List(query string) []httpapi.Listed {
	c.host.T.Helper()
	return As[[]httpapi.Listed](c.Do("GET", "/v2/sandboxes?"+query, nil).Expect(http.StatusOK))
}

// Reserve makes the job of a build.
func (c *Client) Reserve(request Object) httpapi.Reserved {
	c.host.T.Helper()
	return As[httpapi.Reserved](c.Do("POST", "/v3/templates", request).Expect(http.StatusAccepted))
}

// Upload sends the files of a COPY.
func (c *Client) Upload(job httpapi.Reserved, hash, content string) Reply {
	c.host.T.Helper()
	link := As[httpapi.UploadLink](c.Do("GET", "/templates/"+job.TemplateID+"/files/"+hash, nil).Expect(http.StatusCreated))
	return c.Do("PUT", strings.TrimPrefix(link.URL, "http://api.test"), content)
}

// StartBuild sends a job its recipe.
func (c *Client) StartBuild(job httpapi.Reserved, recipe httpapi.BuildRequest) Reply {
	return c.Do("POST", "/v2/templates/"+job.TemplateID+"/builds/"+job.BuildID, recipe)
}

// AwaitBuild returns a job's last status, and its log as one text.
func (c *Client) AwaitBuild(job httpapi.Reserved) (status httpapi.BuildStatus, log string) {
	c.host.T.Helper()
	for status.Status == "" || status.Status == build.Building {
		c.host.Pass(time.Second)
		status = As[httpapi.BuildStatus](c.Do("GET", "/templates/"+job.TemplateID+"/builds/"+job.BuildID+"/status", nil).Expect(http.StatusOK))
	}
	for _, entry := range status.LogEntries {
		log += entry.Message + "\n"
	}
	return status, log
}

// Build follows a recipe, which must succeed, and returns the log.
func (c *Client) Build(name string, recipe httpapi.BuildRequest) string {
	c.host.T.Helper()
	job := c.Reserve(Object{"name": name})
	c.StartBuild(job, recipe).Expect(http.StatusAccepted)
	status, log := c.AwaitBuild(job)
	if status.Status != build.Ready {
		c.host.T.Fatalf("the build has failed:\n%s", log)
	}
	return log
}
