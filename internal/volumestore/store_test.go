package volumestore

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/uuid"

	"agentenv/internal/testkit/memnet"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func serve(t *testing.T, dir string) (store *Store, client *Client, stop func()) {
	store, err := Open(dir)
	must(t, err)
	server := memnet.Serve(store.Handler())
	client = NewClientOver(server.Dial)
	stop = func() { store.Close(); client.Close(); server.Close() }
	t.Cleanup(stop)
	return store, client, stop
}

func TestDeletingAVolumeCutsItsUsersAndFreesItsSpace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, dir, id := t.Context(), t.TempDir(), uuid.NewString()
		must(t, os.MkdirAll(filepath.Join(dir, trashPrefix+"left-by-a-crash", "files"), 0o700))
		_, c, _ := serve(t, dir)
		must(t, c.Create(ctx, id, 1<<20))
		conn, err := c.DialNFS(ctx, id)
		must(t, errors.Join(err, Introduce(conn, "sandbox")))
		stalled, sender := io.Pipe()
		uploaded := make(chan error)
		go func() { _, err := c.Write(ctx, Request{Volume: id, Path: "file"}, stalled); uploaded <- err }()
		_, _ = sender.Write(make([]byte, 64<<10))
		synctest.Wait()

		must(t, errors.Join(c.Delete(ctx, id), c.Delete(ctx, id)))
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("the connection: %v", err)
		}
		synctest.Wait()
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("%v is left", left)
		}
		if _ = sender.Close(); <-uploaded == nil {
			t.Error("the upload has succeeded")
		}
		if _, err := c.DialNFS(ctx, id); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a new connection: %v", err)
		}
		for _, err := range []error{c.Create(ctx, "../"+id, 1), c.Delete(ctx, "."), c.Create(ctx, id, 0)} {
			if !errors.Is(err, fs.ErrInvalid) {
				t.Errorf("got %v", err)
			}
		}
	})
}

func TestFewVolumesStayOpenAndAllAreListed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, dir := t.Context(), t.TempDir()
		store, c, stop := serve(t, dir)
		want := map[string]int64{}
		var id string
		for range maxIdle + 3 {
			id = uuid.NewString()
			must(t, errors.Join(c.Create(ctx, id, 1), c.Create(ctx, id, 1<<20)))
			_, err := c.Write(ctx, Request{Volume: id, Path: "file"}, strings.NewReader(id))
			must(t, errors.Join(err, Check(ctx, dir, id)))
			want[id] = 8192
		}
		synctest.Wait()
		if got, err := c.List(ctx); !maps.Equal(got, want) || len(store.open) != maxIdle {
			t.Errorf("%d are open, and the list is %v, %v", len(store.open), got, err)
		}

		stop()
		must(t, os.WriteFile(filepath.Join(dir, id, "tree.db"), []byte("damaged"), 0))
		_, c, _ = serve(t, dir)
		want[id] = 0
		if got, err := c.List(ctx); !maps.Equal(got, want) {
			t.Errorf("after a restart the list is %v, %v", got, err)
		}
		if _, err := c.Stat(ctx, Request{Volume: id, Path: "file"}); err == nil || errors.Is(err, fs.ErrNotExist) || Check(ctx, dir, id) == nil {
			t.Errorf("the damaged volume: %v", err)
		}
		must(t, c.Delete(ctx, id))
	})
}
