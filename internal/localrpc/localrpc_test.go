package localrpc_test

import (
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"testing"

	"agentenv/internal/localrpc"
)

func TestAMissingPeerIsNamedWithoutTheURLOfTheCall(t *testing.T) {
	err := localrpc.NewClient("volume service", t.TempDir()+"/none").Do(t.Context(), "/v1/write?request=private", nil)
	if !errors.Is(err, localrpc.ErrUnavailable) || !strings.Contains(err.Error(), "volume service") || strings.Contains(err.Error(), "private") {
		t.Fatal(err)
	}
}

func TestAStreamCarriesBytesOrIsRefusedWithTheErrorsKind(t *testing.T) {
	socket, mux := t.TempDir()+"/s", http.NewServeMux()
	localrpc.Stream(mux, "/echo", func(name string, accept func() net.Conn) error {
		if name != "known" {
			return localrpc.NotFound("no %s", name)
		}
		conn := accept()
		_, _ = io.CopyN(conn, conn, 4)
		_ = conn.Close()
		return nil
	})
	l, err := localrpc.Listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = localrpc.Serve(t.Context(), l, mux) }()
	client := localrpc.NewClient("peer", socket)
	if _, err := client.Dial(t.Context(), "/echo", "other"); !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	conn, err := client.Dial(t.Context(), "/echo", "known")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "ping")
	if echoed, err := io.ReadAll(conn); string(echoed) != "ping" {
		t.Fatal(string(echoed), err)
	}
}
