package imagecache

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"agentenv/internal/localrpc"
)

// Version 1 of the image service's protocol.
const (
	callPull    = "/v1/pull"
	callImport  = "/v1/import"
	callRead    = "/v1/read"
	callCollect = "/v1/collect"
	callUsage   = "/v1/usage"

	maxRead = 4 << 20
)

type readRequest struct {
	Image  string `json:"image"`
	Offset int64  `json:"offset"`
	Size   int    `json:"size"`
}

// Handler serves the cache to Client.
func (c *Cache) Handler() http.Handler {
	mux := http.NewServeMux()
	localrpc.Handle(mux, callPull, c.Pull)
	localrpc.Handle(mux, callCollect, func(_ context.Context, keep []string) (localrpc.None, error) {
		return localrpc.None{}, c.Collect(keep)
	})
	localrpc.Handle(mux, callUsage, func(context.Context, localrpc.None) (Usage, error) { return c.Usage(), nil })
	mux.HandleFunc("POST "+callImport, func(w http.ResponseWriter, r *http.Request) {
		image, err := c.Import(r.Context(), r.Body)
		// A sender that is cut off reports its failed write, not our reason.
		_, _ = io.Copy(io.Discard, r.Body)
		localrpc.Reply(w, image, err)
	})
	mux.HandleFunc("POST "+callRead, func(w http.ResponseWriter, r *http.Request) {
		var req readRequest
		if err := json.NewDecoder(r.Body).Decode(&req); err != nil || req.Offset < 0 || req.Size < 0 || req.Size > maxRead {
			localrpc.Reply(w, nil, localrpc.Invalid("malformed read"))
			return
		}
		data := make([]byte, req.Size)
		if err := c.ReadImage(r.Context(), req.Image, data, req.Offset); err != nil {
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

// Pull calls Cache.Pull.
func (c *Client) Pull(ctx context.Context, r Remote) (Image, error) {
	return localrpc.Call[Image](ctx, c.rpc, callPull, r)
}

// Import calls Cache.Import.
func (c *Client) Import(ctx context.Context, stream io.Reader) (Image, error) {
	return localrpc.Upload[Image](ctx, c.rpc, callImport, stream)
}

// Collect calls Cache.Collect.
func (c *Client) Collect(ctx context.Context, keep []string) error {
	return c.rpc.Do(ctx, callCollect, keep)
}

// Usage calls Cache.Usage.
func (c *Client) Usage(ctx context.Context) (Usage, error) {
	return localrpc.Call[Usage](ctx, c.rpc, callUsage, localrpc.None{})
}

// ReadImage calls Cache.ReadImage.
func (c *Client) ReadImage(ctx context.Context, id string, p []byte, off int64) error {
	req, err := json.Marshal(readRequest{Image: id, Offset: off, Size: len(p)})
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
