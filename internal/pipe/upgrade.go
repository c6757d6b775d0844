package pipe

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"time"
)

// Upgrade posts in as JSON on a new connection, which carries raw bytes once the other side has called Accept.
// The caller must be the first to speak on it. After an error it is closed, and the text of a refusal is the error.
func Upgrade(ctx context.Context, conn net.Conn, path string, header http.Header, in any) error {
	return UpgradeOr(ctx, conn, path, header, in, func(resp *http.Response) error {
		text, _ := io.ReadAll(io.LimitReader(resp.Body, 4<<10))
		return errors.New(string(bytes.TrimSpace(text)))
	})
}

// UpgradeOr is Upgrade for a caller that reads a refusal itself.
func UpgradeOr(ctx context.Context, conn net.Conn, path string, header http.Header, in any, refusal func(*http.Response) error) (err error) {
	defer AbortWith(ctx, conn)()
	defer func() {
		if err != nil {
			Abort(conn)
		}
	}()
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://local"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	maps.Copy(req.Header, header)
	if err := req.Write(conn); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	return refusal(resp)
}

// Serve answers Upgrade. open prepares for the call or refuses it, and use then gets the connection, which it must close.
// If the caller has left in between, that connection is closed already.
func Serve[In any](open func(context.Context, In) (use func(net.Conn), err error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var in In
		var use func(net.Conn)
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 4<<20))
		if err == nil {
			err = json.Unmarshal(body, &in)
		}
		if err == nil {
			use, err = open(r.Context(), in)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		use(Accept(w))
	})
}

// Accept answers Upgrade, for a handler that has read the request's body. The connection is the caller's to close.
func Accept(w http.ResponseWriter) net.Conn {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		conn, _ = net.Pipe()
		Abort(conn)
		return conn
	}
	_ = conn.SetDeadline(time.Time{})
	_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n") // after a failure, its user fails too
	return conn
}
