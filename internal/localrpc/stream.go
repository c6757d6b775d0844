package localrpc

import (
	"context"
	"net"
	"net/http"

	"agentenv/internal/pipe"
)

// Dial calls a path that Stream serves, and returns the connection for raw bytes. The caller must speak first on it.
func (c *Client) Dial(ctx context.Context, path string, in any) (net.Conn, error) {
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, c.lost(ctx, err)
	}
	var refused error
	err = pipe.UpgradeOr(ctx, conn, path, nil, in, func(resp *http.Response) error {
		refused = c.refusal(resp.Request, resp)
		return refused
	})
	switch {
	case refused != nil:
		return nil, refused
	case err != nil:
		return nil, c.lost(ctx, err)
	}
	return conn, nil
}

// Stream serves fn at path. It either fails, or calls accept for the connection, which it must close.
func Stream[In any](mux *http.ServeMux, path string, fn func(in In, accept func() net.Conn) error) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		in, err := decode[In](r)
		if err == nil {
			err = fn(in, func() net.Conn { return pipe.Accept(w) })
		}
		if err != nil {
			Reply(w, nil, err)
		}
	})
}
