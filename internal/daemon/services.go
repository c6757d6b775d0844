package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	sd "github.com/coreos/go-systemd/v22/daemon"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/egress"
	"agentenv/internal/fault"
	"agentenv/internal/localrpc"
	"agentenv/internal/settings"
	"agentenv/internal/volumestore"
	"agentenv/snapshots"
)

const (
	aboutCall = "/v1/about"
	heapCall  = "/v1/heap"
)

type about struct {
	Release string `json:"release"`
	DataDir string `json:"dataDir"`
	// Goroutines is for finding leaks.
	Goroutines int `json:"goroutines"`
}

func askAbout(ctx context.Context, s *settings.Settings, role string) (about, error) {
	client := localrpc.NewClient(role+" service", s.Socket(role))
	defer client.Close()
	return localrpc.Call[about](ctx, client, aboutCall, localrpc.None{})
}

// liveHeap is for finding leaks. It collects twice, since pools outlast one collection.
func liveHeap(localrpc.None) (uint64, error) {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc, nil
}

// withAbout adds the calls that the local socket of each of our services has.
func withAbout(s *settings.Settings, h http.Handler) http.Handler {
	mux := http.NewServeMux()
	localrpc.Query(mux, aboutCall, func(localrpc.None) (about, error) { return about{Version, s.DataDir, runtime.NumGoroutine()}, nil })
	localrpc.Query(mux, heapCall, liveHeap)
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	fault.Serve(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Not through the mux, which would clean the paths of traffic for a sandbox.
		if own, pattern := mux.Handler(r); pattern != "" && r.Header.Get(httpapi.SandboxHeader) == "" {
			own.ServeHTTP(w, r)
		} else {
			h.ServeHTTP(w, r)
		}
	})
}

func serveHelper(ctx context.Context, s *settings.Settings, l net.Listener, h http.Handler) error {
	Notify(sd.SdNotifyReady)
	return localrpc.Serve(ctx, l, withAbout(s, h))
}

// makeFolders makes the two folders that are all that stands between other users and the sandboxes.
func makeFolders(s *settings.Settings) error {
	for _, dir := range []string{s.DataDir, s.RunDir} {
		if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
			return err
		}
	}
	shared := filepath.Dir(s.Socket(ImagesRole))
	return errors.Join(os.MkdirAll(shared, 0o711), os.Chmod(shared, 0o711))
}

// keepReachable returns a path to a socket that still works once this process may not enter the folders above the socket's.
func keepReachable(socket string) (string, error) {
	dir, name := filepath.Split(socket)
	fd, err := syscall.Open(dir, syscall.O_DIRECTORY|syscall.O_CLOEXEC, 0)
	return fmt.Sprintf("/proc/self/fd/%d/%s", fd, name), err
}

func unixDialer(socket string) func(context.Context) (net.Conn, error) {
	return func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) }
}

// RunStore runs the store until ctx ends.
func RunStore(ctx context.Context, s *settings.Settings) error {
	account, err := enterFolder(s, StoreRole, "snapshots")
	if err != nil {
		return err
	}
	images, err := keepReachable(s.Socket(ImagesRole))
	if err != nil {
		return err
	}
	store, err := snapshots.Open(".", s.RunDir, imagecache.NewClient(images))
	if err != nil {
		return err
	}
	defer store.Close()
	l, err := localrpc.Listen(s.Socket(StoreRole))
	if err != nil {
		return err
	}
	if err := account.become(); err != nil {
		return err
	}
	store.StartCompactor()
	return serveHelper(ctx, s, l, store.Handler())
}

// RunImages runs the image service until ctx ends.
func RunImages(ctx context.Context, s *settings.Settings) error {
	account, err := enterFolder(s, ImagesRole, "images")
	if err != nil {
		return err
	}
	l, err := localrpc.Listen(s.Socket(ImagesRole))
	if err != nil {
		return err
	}
	if err := errors.Join(os.Chmod(s.Socket(ImagesRole), 0o666), account.become()); err != nil {
		return err
	}
	cache, err := imagecache.Open(".")
	if err != nil {
		return err
	}
	return serveHelper(ctx, s, l, cache.Handler())
}

// RunVolumes runs the volume service until ctx ends.
func RunVolumes(ctx context.Context, s *settings.Settings) error {
	account, err := enterFolder(s, VolumesRole, VolumesDir)
	if err != nil {
		return err
	}
	l, err := localrpc.Listen(s.Socket(VolumesRole))
	if err != nil {
		return err
	}
	if err := account.become(); err != nil {
		return err
	}
	store, err := volumestore.Open(".")
	if err != nil {
		return err
	}
	defer store.Close()
	return serveHelper(ctx, s, l, store.Handler())
}

// RunEgress runs the egress service until ctx ends.
func RunEgress(ctx context.Context, s *settings.Settings) error {
	broker, err := keepReachable(s.Socket(brokerRole))
	if err != nil {
		return err
	}
	l, err := localrpc.Listen(s.Socket(EgressRole))
	if err != nil {
		return err
	}
	if err := errors.Join(os.Chdir("/"), accountOf(EgressRole).dropRoot()); err != nil {
		return err
	}
	return serveHelper(ctx, s, l, egress.NewService(unixDialer(broker)).Handler())
}
