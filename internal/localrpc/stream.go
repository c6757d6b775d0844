package localrpc

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
)

// Dial calls a path whose handler uses Accept, and returns the connection for raw bytes. The caller must speak first on it.
func (c *Client) Dial(ctx context.Context, path string) (_ net.Conn, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://local"+path, nil)
	if err != nil {
		return nil, err
	}
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, c.lost(ctx, err)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	defer func() {
		if err != nil {
			_ = conn.Close()
		}
	}()
	if err := req.Write(conn); err != nil {
		return nil, c.lost(ctx, err)
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), req)
	if err != nil {
		return nil, c.lost(ctx, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusSwitchingProtocols {
		return nil, c.refusal(req, resp)
	}
	return conn, nil
}

// Accept answers Dial. The connection is the caller's to close.
func Accept(w http.ResponseWriter) (net.Conn, error) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	if _, err := io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n"); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
