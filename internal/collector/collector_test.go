package collector

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"agentenv/imagecache"
	"agentenv/internal/localrpc"
	"agentenv/snapshots"
)

// services stands in for a store of the first release, and for the image service.
type services struct {
	*Collector
	// trim is what the cache does to make room.
	trim func()
	// deleting is called before a snapshot goes.
	deleting func(id string)

	mu          sync.Mutex
	snapshots   map[string]snapshots.Platform
	inventories int
	kept        []string
}

func newServices(t *testing.T, stored map[string]snapshots.Platform) *services {
	s, mux, socket := &services{snapshots: stored, deleting: func(string) {}, trim: func() {}}, http.NewServeMux(), filepath.Join(t.TempDir(), "s")
	locked := func(fn func()) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		fn()
		return nil
	}
	localrpc.Query(mux, "/v1/inventory", func(localrpc.None) (inv snapshots.Inventory, err error) {
		err = locked(func() { inv.Snapshots = maps.Clone(s.snapshots); s.inventories++ })
		return inv, err
	})
	localrpc.Command(mux, "/v1/snapshots/delete", func(id string) error {
		s.deleting(id)
		return locked(func() { delete(s.snapshots, id) })
	})
	localrpc.Query(mux, "/v1/leases", func(localrpc.None) (imagecache.Leases, error) { return imagecache.Leases{}, nil })
	localrpc.Command(mux, "/v1/collect", func(c imagecache.Collection) error { return locked(func() { s.kept = c.Keep }) })
	l, err := localrpc.Listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = localrpc.Serve(t.Context(), l, mux) }()
	s.Collector = New(Config{
		Holds: NewHolds(), Store: snapshots.NewClient(socket, ""), Images: imagecache.NewClient(socket),
		Trim: func(context.Context) (int64, error) { s.trim(); return 0, nil }, Ready: func() error { return nil },
	})
	return s
}

func TestNothingWaitsForALongCollection(t *testing.T) {
	stored := map[string]snapshots.Platform{"template": {}}
	for i := range 10_000 {
		stored[fmt.Sprint("old", i)] = snapshots.Platform{}
	}
	s := newServices(t, stored)
	begun, goOn := make(chan struct{}), make(chan struct{})
	announce := sync.OnceFunc(func() { close(begun) })
	s.deleting = func(id string) {
		if strings.HasPrefix(id, "old") {
			announce()
			<-goOn
		}
	}
	s.trim = s.Holds.Hold("template").Close
	collected := make(chan error)
	go func() { collected <- s.Collect(t.Context()) }()
	<-begun

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	s.Holds.Revive("other").Close()
	if err := s.MakeRoom(ctx); err != nil {
		t.Fatal(err)
	}
	s.mu.Lock()
	if _, there := s.snapshots["template"]; there || len(s.snapshots) != 10_000 {
		t.Errorf("%d snapshots are left, and the one that had to make room: %v", len(s.snapshots), there)
	}
	s.mu.Unlock()
	close(goOn)
	if err := <-collected; err != nil || len(s.snapshots) != 0 {
		t.Errorf("Collect = %v, with %d snapshots left", err, len(s.snapshots))
	}
}

func TestAPassDeletesWhatWasLetGoAndKeepsWhatIsHeldAgain(t *testing.T) {
	image := func(letter string) string { return strings.Repeat(letter, 64) }
	s := newServices(t, map[string]snapshots.Platform{"held": {Image: image("a")}, "released": {Image: image("b")}, "revived": {}, "stray": {}})
	pass := func(wantSnapshots string, wantImages ...string) {
		t.Helper()
		err := s.pass(t.Context(), false)
		if left := strings.Join(slices.Sorted(maps.Keys(s.snapshots)), " "); err != nil || left != wantSnapshots || !slices.Equal(s.kept, wantImages) {
			t.Errorf("the pass gave %v, and left %q and the images %v", err, left, s.kept)
		}
	}
	defer s.Holds.Hold("held").Close()
	others := s.Holds.Hold("released", "revived", image("c"))
	pass("held released revived", image("a"), image("b"), image("c"))
	others.Close()
	defer s.Holds.Revive("revived").Close()
	pass("held revived", image("a"))
}

func TestAHoldEndsOnlyOnce(t *testing.T) {
	holds := NewHolds()
	first, second := holds.Hold("snapshot"), holds.Hold("snapshot")
	defer second.Close()
	first.Close()
	first.Close()
	if n := holds.Count("snapshot"); n != 1 {
		t.Errorf("%d holds are left", n)
	}
}

type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestAForgottenHoldIsLogged(t *testing.T) {
	logged := make(lines, 1)
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(logged, nil)))
	NewHolds().Hold("forgotten")
	runtime.GC()
	if line := <-logged; !strings.Contains(line, "forgotten") {
		t.Errorf("the log has %q", line)
	}
}
