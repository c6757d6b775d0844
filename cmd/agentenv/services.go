package main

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

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/fault"
	"agentenv/internal/localrpc"
	"agentenv/internal/settings"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/qemu"
)

// The roles of our processes, which name their commands, sockets and units.
const (
	adminRole  = "admin"
	storeRole  = "store"
	imagesRole = "images"
)

// helperCommand is a command that the server starts. It is told its folders, so it cannot disagree with the server about them.
func helperCommand(use, short string, run func(*cobra.Command, *settings.Settings) error) *cobra.Command {
	return &cobra.Command{
		Use: use + " DATA_DIR RUN_DIR", Short: short, Hidden: true, Args: cobra.ExactArgs(2), PersistentPreRun: noSettings,
		RunE: func(cmd *cobra.Command, args []string) error {
			return run(cmd, &settings.Settings{DataDir: args[0], RunDir: args[1]})
		},
	}
}

func noSettings(*cobra.Command, []string) {}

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
	localrpc.Query(mux, aboutCall, func(localrpc.None) (about, error) { return about{version, s.DataDir, runtime.NumGoroutine()}, nil })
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
	notify(daemon.SdNotifyReady)
	return localrpc.Serve(ctx, l, withAbout(s, h))
}

// makeFolders makes the two folders that are all that stands between other users and the sandboxes.
func makeFolders(s *settings.Settings) error {
	for _, dir := range []string{s.DataDir, s.RunDir} {
		if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
			return err
		}
	}
	shared := filepath.Dir(s.Socket(imagesRole))
	return errors.Join(os.MkdirAll(shared, 0o711), os.Chmod(shared, 0o711))
}

func storeCommand() *cobra.Command {
	return helperCommand(storeRole, "Serve the memory and disks of all VMs", func(cmd *cobra.Command, s *settings.Settings) error {
		account, err := enterFolder(s, storeRole, "snapshots")
		if err != nil {
			return err
		}
		dir, name := filepath.Split(s.Socket(imagesRole))
		shared, err := syscall.Open(dir, syscall.O_DIRECTORY|syscall.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		store, err := snapshots.Open(".", s.RunDir, imagecache.NewClient(fmt.Sprintf("/proc/self/fd/%d/%s", shared, name)))
		if err != nil {
			return err
		}
		defer store.Close()
		l, err := localrpc.Listen(s.Socket(storeRole))
		if err != nil {
			return err
		}
		if err := account.become(); err != nil {
			return err
		}
		store.StartCompactor()
		return serveHelper(cmd.Context(), s, l, store.Handler())
	})
}

func imagesCommand() *cobra.Command {
	return helperCommand(imagesRole, "Pull and serve images", func(cmd *cobra.Command, s *settings.Settings) error {
		account, err := enterFolder(s, imagesRole, "images")
		if err != nil {
			return err
		}
		l, err := localrpc.Listen(s.Socket(imagesRole))
		if err != nil {
			return err
		}
		if err := errors.Join(os.Chmod(s.Socket(imagesRole), 0o666), account.become()); err != nil {
			return err
		}
		cache, err := imagecache.Open(".")
		if err != nil {
			return err
		}
		return serveHelper(cmd.Context(), s, l, cache.Handler())
	})
}

const unmountName = "unmount"

func unmountCommand() *cobra.Command {
	return &cobra.Command{
		Use: unmountName + " RUN_DIR", Short: "Remove the mounts of a store that has ended", Hidden: true, Args: cobra.ExactArgs(1),
		PersistentPreRun: noSettings, Run: func(_ *cobra.Command, args []string) { snapshots.Unmount(args[0]) },
	}
}

const (
	jailName = "jail"
	qemuName = "launch-qemu"
)

func slotCommand(use, short string, become func() error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Hidden: true, Args: cobra.NoArgs, PersistentPreRun: noSettings,
		RunE: func(*cobra.Command, []string) error { return become() },
	}
}

func jailCommand() *cobra.Command {
	return slotCommand(jailName, "Confine a slot and become its VMM", vmunit.Jail)
}

func qemuCommand() *cobra.Command {
	return slotCommand(qemuName, "Wait in a slot, then become QEMU", qemu.Launch)
}
