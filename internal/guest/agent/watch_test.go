package agent

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"agentenv/internal/guest/envd"
)

// watch starts a watch, and returns a function that waits for its next event.
func (f *fixture) watch(req envd.PathRequest) func() envd.FileEvent {
	f.Helper()
	req.AllowNetworkMounts = true // the temporary folder may be on one
	stream := openStream[envd.WatchResponse](f, envd.FilesystemWatchDir, req)
	if next(f, stream).Start == nil {
		f.Fatal("the stream does not begin with its start")
	}
	return func() envd.FileEvent { return *next(f, stream).Filesystem }
}

func summary(e envd.FileEvent) string {
	return strings.TrimPrefix(e.Type, "EVENT_TYPE_") + " " + e.Name
}

func TestAWatchReportsEachKindOfChange(t *testing.T) {
	f := newFixture(t)
	f.write("sub/old", "")
	nextEvent := f.watch(envd.PathRequest{IncludeEntry: true})
	expect := func(err error, want string, withEntry bool) {
		t.Helper()
		f.must(err)
		if got := nextEvent(); summary(got) != want || (got.Entry != nil) != withEntry {
			t.Errorf("got %+v, want %s", got, want)
		}
	}
	f.write("sub/unseen", "") // the watch is not recursive
	file, err := os.Create(f.path("a"))
	expect(err, "CREATE a", true)
	_, err = file.WriteString("x")
	expect(errors.Join(err, file.Close()), "WRITE a", true)
	expect(os.Chmod(f.path("a"), 0o600), "CHMOD a", true)
	expect(os.Rename(f.path("a"), f.path("b")), "RENAME a", false)
	expect(nil, "CREATE b", true)
	expect(os.Remove(f.path("b")), "REMOVE b", false)
}

func TestARecursiveWatchSeesInsideNewFolders(t *testing.T) {
	f := newFixture(t)
	f.write("watched/old/file", "")
	f.write("outside/inner/file", "")
	nextEvent := f.watch(envd.PathRequest{Path: f.path("watched"), Recursive: true})
	expect := func(events ...string) {
		t.Helper()
		for _, want := range events {
			if got := summary(nextEvent()); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		}
	}
	f.must(os.Remove(f.path("watched/old/file")), os.Rename(f.path("outside"), f.path("watched/new")))
	expect("REMOVE old/file", "CREATE new", "CREATE new/inner", "CREATE new/inner/file")
	f.must(os.Remove(f.path("watched/new/inner/file")))
	expect("REMOVE new/inner/file")
}

func TestAPolledWatch(t *testing.T) {
	f := newFixture(t)
	_, err := call[envd.Watcher](f, envd.FilesystemCreateWatcher, envd.PathRequest{Path: f.path("missing")})
	f.expectError(err, connect.CodeNotFound, "does not exist")
	watcher, err := call[envd.Watcher](f, envd.FilesystemCreateWatcher, envd.PathRequest{AllowNetworkMounts: true})
	f.must(err, os.Mkdir(f.path("a"), 0o755))
	var polled envd.WatcherEvents
	for len(polled.Events) == 0 {
		polled, err = call[envd.WatcherEvents](f, envd.FilesystemWatcherEvents, watcher)
		f.must(err)
	}
	if len(polled.Events) != 1 || summary(polled.Events[0]) != "CREATE a" {
		t.Errorf("got %+v", polled.Events)
	}
	if again, err := call[envd.WatcherEvents](f, envd.FilesystemWatcherEvents, watcher); err != nil || len(again.Events) > 0 {
		t.Errorf("a second poll gave %+v, %v", again, err)
	}
	_, err = call[envd.Empty](f, envd.FilesystemRemoveWatcher, watcher)
	f.must(err)
	_, err = call[envd.WatcherEvents](f, envd.FilesystemWatcherEvents, watcher)
	f.expectError(err, connect.CodeNotFound, watcher.ID)
}

func TestAPollReportsAFailureAfterTheEventsBeforeIt(t *testing.T) {
	failure := errors.New("overflow")
	failed := &polledWatch{watch: &watch{err: failure}, pending: make(chan envd.FileEvent, 1)}
	failed.pending <- envd.FileEvent{Name: "a", Type: "EVENT_TYPE_WRITE"}
	close(failed.pending)
	all := &polledWatches{byID: map[string]*polledWatch{"w": failed}}
	if got, err := all.poll(t.Context(), nil, &envd.Watcher{ID: "w"}); err != nil || len(got.Events) != 1 {
		t.Errorf("the first poll gave %+v, %v", got, err)
	}
	if _, err := all.poll(t.Context(), nil, &envd.Watcher{ID: "w"}); !errors.Is(err, failure) {
		t.Errorf("the second poll gave %v", err)
	}
}

func TestAPollHasEveryChangeThatWasMadeBeforeIt(t *testing.T) {
	f := newFixture(t)
	watcher, err := call[envd.Watcher](f, envd.FilesystemCreateWatcher, envd.PathRequest{AllowNetworkMounts: true})
	f.must(err)
	polled := &polledWatches{start: f.agent.startWatch, byID: map[string]*polledWatch{}}
	direct, err := polled.create(t.Context(), account{}, &envd.PathRequest{Path: f.dir, AllowNetworkMounts: true})
	f.must(err)
	defer polled.byID[direct.ID].stop()
	for i := range 200 {
		name := fmt.Sprint(i)
		f.must(os.Mkdir(f.path(name), 0o755))
		// Without HTTP in between, nothing gives the watch time to catch up.
		if got, err := polled.poll(t.Context(), nil, &direct); err != nil || len(got.Events) != 1 || got.Events[0].Name != name {
			t.Fatalf("poll %d gave %+v: %v", i, got, err)
		}
	}
	if got, err := call[envd.WatcherEvents](f, envd.FilesystemWatcherEvents, watcher); err != nil || len(got.Events) != 200 {
		t.Errorf("one poll for all gave %d events: %v", len(got.Events), err)
	}
}
