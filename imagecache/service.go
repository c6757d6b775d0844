package imagecache

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"agentenv/imagecache/registry"
	"agentenv/internal/bucket"
	"agentenv/internal/localrpc"
)

// Version 1 of the image service's protocol.
const (
	callConfigure = "/v1/configure"
	callReserve   = "/v1/reserve"
	callAttend    = "/v1/attend"
	callPull      = "/v1/pull"
	callImport    = "/v1/import"
	callRead      = "/v1/read"
	callLeases    = "/v1/leases"
	callCollect   = "/v1/collect"
	callUsage     = "/v1/usage"
	callPin       = "/v1/pin"
	callUnpin     = "/v1/unpin"
	callClear     = "/v1/clear"
	callExport    = "/v1/export"
	callAdopt     = "/v1/adopt"
	callEvict     = "/v1/evict"
	callContents  = "/v1/contents"
	callImported  = "/v1/imported"

	maxRead = 4 << 20
)

type readRequest struct {
	Image  string `json:"image"`
	Offset int64  `json:"offset"`
	Size   int    `json:"size"`
	// File, if set, is a file of the bucket to read instead of an image.
	File *bucket.Read `json:"far,omitempty"`
	// Layer, if set, is a layer's tar to read instead.
	Layer *LayerOf `json:"layer,omitempty"`
}

type contentsRequest struct {
	Image string `json:"image"`
	Lease string `json:"lease"`
}

type adoptRequest struct {
	Shared
	Lease string `json:"lease"`
}

type pullRequest struct {
	Remote
	Lease string `json:"lease"`
}

// Handler serves the cache to Client.
func (c *Cache) Handler() http.Handler {
	mux := http.NewServeMux()
	localrpc.Command(mux, callConfigure, c.Configure)
	localrpc.Command(mux, callReserve, c.SetReserve)
	localrpc.Handle(mux, callAttend, c.keychain.poll)
	localrpc.Handle(mux, callPull, func(ctx context.Context, r pullRequest) (Image, error) { return c.Pull(ctx, r.Remote, r.Lease) })
	localrpc.Query(mux, callLeases, func(localrpc.None) (Leases, error) { return c.Leases(), nil })
	localrpc.Command(mux, callCollect, c.Collect)
	localrpc.Query(mux, callUsage, func(localrpc.None) (Usage, error) { return c.Usage(), nil })
	localrpc.Handle(mux, callPin, c.Pin)
	localrpc.Command(mux, callUnpin, c.Unpin)
	localrpc.Command(mux, callClear, c.Clear)
	localrpc.Query(mux, callExport, c.Export)
	localrpc.Handle(mux, callAdopt, func(ctx context.Context, r adoptRequest) (Image, error) { return c.Adopt(ctx, r.Shared, r.Lease) })
	localrpc.Command(mux, callEvict, c.Evict)
	localrpc.Handle(mux, callContents, func(ctx context.Context, r contentsRequest) (Contents, error) {
		return c.Contents(ctx, r.Image, r.Lease)
	})
	localrpc.Query(mux, callImported, c.Imported)
	mux.HandleFunc("POST "+callImport, func(w http.ResponseWriter, r *http.Request) {
		image, err := c.Import(r.Context(), r.Body, r.URL.Query().Get("lease"))
		// Read the rest of the upload. Otherwise the sender reports its failed write, and not our error.
		_, _ = io.Copy(io.Discard, r.Body)
		localrpc.Reply(w, image, err)
	})
	mux.HandleFunc("POST "+callRead, func(w http.ResponseWriter, r *http.Request) {
		var req readRequest
		if err := json.NewDecoder(r.Body).Decode(&req); err != nil || req.Offset < 0 || req.Size < 0 || req.Size > maxRead {
			localrpc.Reply(w, nil, localrpc.Invalid("malformed read"))
			return
		}
		_, _ = io.Copy(io.Discard, r.Body) // net/http notices a caller that leaves only once the body has been read
		data := make([]byte, req.Size)
		var err error
		switch {
		case req.File != nil:
			err = c.ReadFile(r.Context(), *req.File, data)
		case req.Layer != nil:
			err = c.ReadLayer(r.Context(), *req.Layer, data, req.Offset)
		default:
			err = c.ReadImage(r.Context(), req.Image, data, req.Offset)
		}
		if err != nil {
			localrpc.Reply(w, nil, err)
			return
		}
		w.Header().Set("Content-Length", fmt.Sprint(len(data)))
		_, _ = w.Write(data) // the store asks again if this is lost
	})
	return mux
}

// Client calls a Cache in another process. Its methods mean what the Cache's do.
type Client struct{ rpc *localrpc.Client }

// NewClient returns a client of the image service that listens at socket.
func NewClient(socket string) *Client {
	return &Client{rpc: localrpc.NewClient("image service", socket)}
}

// Configure calls Cache.Configure.
func (c *Client) Configure(ctx context.Context, config Config) error {
	return c.rpc.Do(ctx, callConfigure, config)
}

// SetReserve calls Cache.SetReserve.
func (c *Client) SetReserve(ctx context.Context, bytes int64) error {
	return c.rpc.Do(ctx, callReserve, bytes)
}

// ServeLogins answers the service's requests for logins, until ctx or the service ends.
func (c *Client) ServeLogins(ctx context.Context, logins registry.Keychain) error {
	var last loginReply
	for {
		q, err := localrpc.Call[loginRequest](ctx, c.rpc, callAttend, last)
		if err != nil {
			return err
		}
		last = loginReply{ID: q.ID}
		if last.Login, err = logins(ctx, q.Repository); err != nil {
			last.Error = err.Error()
		}
	}
}

// Pull calls Cache.Pull.
func (c *Client) Pull(ctx context.Context, r Remote, lease string) (Image, error) {
	return localrpc.Call[Image](ctx, c.rpc, callPull, pullRequest{r, lease})
}

// Import calls Cache.Import.
func (c *Client) Import(ctx context.Context, stream io.Reader, lease string) (Image, error) {
	return localrpc.Upload[Image](ctx, c.rpc, callImport+"?lease="+url.QueryEscape(lease), stream)
}

// Leases calls Cache.Leases.
func (c *Client) Leases(ctx context.Context) (Leases, error) {
	return localrpc.Call[Leases](ctx, c.rpc, callLeases, localrpc.None{})
}

// Collect calls Cache.Collect.
func (c *Client) Collect(ctx context.Context, now Collection) error {
	return c.rpc.Do(ctx, callCollect, now)
}

// Pin calls Cache.Pin.
func (c *Client) Pin(ctx context.Context, pin Pin) (Pin, error) {
	return localrpc.Call[Pin](ctx, c.rpc, callPin, pin)
}

// Unpin calls Cache.Unpin.
func (c *Client) Unpin(ctx context.Context, name string) error { return c.rpc.Do(ctx, callUnpin, name) }

// Clear calls Cache.Clear.
func (c *Client) Clear(ctx context.Context, indexes bool) error {
	return c.rpc.Do(ctx, callClear, indexes)
}

// Usage calls Cache.Usage.
func (c *Client) Usage(ctx context.Context) (Usage, error) {
	return localrpc.Call[Usage](ctx, c.rpc, callUsage, localrpc.None{})
}

// Export calls Cache.Export.
func (c *Client) Export(ctx context.Context, id string) ([]string, error) {
	return localrpc.Call[[]string](ctx, c.rpc, callExport, id)
}

// Adopt calls Cache.Adopt.
func (c *Client) Adopt(ctx context.Context, s Shared, lease string) (Image, error) {
	return localrpc.Call[Image](ctx, c.rpc, callAdopt, adoptRequest{s, lease})
}

// Evict calls Cache.Evict.
func (c *Client) Evict(ctx context.Context, files map[string]bucket.File) error {
	return c.rpc.Do(ctx, callEvict, files)
}

// Contents calls Cache.Contents.
func (c *Client) Contents(ctx context.Context, id, lease string) (Contents, error) {
	return localrpc.Call[Contents](ctx, c.rpc, callContents, contentsRequest{id, lease})
}

// Imported calls Cache.Imported.
func (c *Client) Imported(ctx context.Context, id string) (Contents, error) {
	return localrpc.Call[Contents](ctx, c.rpc, callImported, id)
}

// ReadLayer calls Cache.ReadLayer.
func (c *Client) ReadLayer(ctx context.Context, of LayerOf, p []byte, off int64) error {
	return c.read(ctx, readRequest{Layer: &of, Offset: off, Size: len(p)}, p)
}

// ReadFile calls Cache.ReadFile.
func (c *Client) ReadFile(ctx context.Context, r bucket.Read, p []byte) error {
	return c.read(ctx, readRequest{File: &r, Size: len(p)}, p)
}

// ReadImage calls Cache.ReadImage.
func (c *Client) ReadImage(ctx context.Context, id string, p []byte, off int64) error {
	return c.read(ctx, readRequest{Image: id, Offset: off, Size: len(p)}, p)
}

func (c *Client) read(ctx context.Context, r readRequest, p []byte) error {
	req, err := json.Marshal(r)
	if err != nil {
		return err
	}
	body, err := c.rpc.Send(ctx, callRead, bytes.NewReader(req))
	if err != nil {
		return err
	}
	defer body.Close()
	if _, err := io.ReadFull(body, p); err != nil {
		return fmt.Errorf("%w: %w", localrpc.ErrUnavailable, err)
	}
	return nil
}
