package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
	"agentenv/internal/guest"
	"agentenv/internal/guest/memmap"
)

func plainErrors(fn func(http.ResponseWriter, *http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if err := fn(w, r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}
}

// query serves a call whose answer, unless it is nil, is sent as JSON.
func query[In, Out any](mux *http.ServeMux, path string, fn func(context.Context, In) (*Out, error)) {
	mux.HandleFunc("POST "+path, plainErrors(func(w http.ResponseWriter, r *http.Request) error {
		var in In
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			return err
		}
		out, err := fn(r.Context(), in)
		switch {
		case err != nil:
			return err
		case out == nil:
			w.WriteHeader(http.StatusNoContent)
		default:
			writeJSON(w, http.StatusOK, out)
		}
		return nil
	}))
}

func control[In any](mux *http.ServeMux, path string, fn func(context.Context, In) error) {
	query(mux, path, func(ctx context.Context, in In) (*struct{}, error) { return nil, fn(ctx, in) })
}

func (a *agent) controlHandler() http.Handler {
	mux := http.NewServeMux()
	control(mux, guest.CallWake, a.wake)
	control(mux, guest.CallMount, func(_ context.Context, m guest.Mount) error { return a.mountRoot(m) })
	mux.HandleFunc("POST "+guest.CallReady, a.init.awaitReady)
	query(mux, guest.CallFreeze, func(ctx context.Context, f guest.Freeze) (*guest.Frozen, error) {
		if err := a.freezer.freeze(ctx, f.Token); err != nil {
			return nil, err
		}
		if err := a.volumes.flush(ctx); err != nil {
			a.activity.log("a capture went ahead before all writes had reached their volumes: %v", err)
		}
		if !f.Report {
			return nil, nil
		}
		return &guest.Frozen{Memmap: a.memmap, DiskFreed: a.freeBlocks.worthScanning()}, nil
	})
	query(mux, guest.CallMemmap, func(context.Context, struct{}) (*memmap.Map, error) { return a.memmap, nil })
	query(mux, guest.CallFreeBlocks, func(_ context.Context, within byterange.Set) (*byterange.Set, error) {
		free, err := a.freeBlocks.scan(within)
		return &free, err
	})
	control(mux, guest.CallFlush, func(ctx context.Context, _ struct{}) error { return a.volumes.syncAll(ctx) })
	mux.HandleFunc("POST "+guest.CallVolumes, a.volumes.serveMount)
	control(mux, guest.CallThaw, func(_ context.Context, f guest.Freeze) error {
		return errors.Join(a.setClock(f.UnixNano), a.freezer.thaw(f.Token))
	})
	control(mux, guest.CallClock, func(_ context.Context, unixNano int64) error { return a.setClock(unixNano) })
	mux.HandleFunc("POST "+guest.CallPrepare, plainErrors(a.prepare))
	mux.HandleFunc("POST "+guest.CallCopy, plainErrors(a.copyIn))
	mux.HandleFunc("POST "+guest.CallTunnel, a.tunnel)
	a.serveTrust(mux)
	query(mux, guest.CallProgress, a.processes.progress)
	rootFiles{&a.disk, &a.procMount}.serve(mux)
	ports := &hostPorts{relay: a.relay, waiting: map[int]chan net.Conn{}}
	control(mux, guest.CallListen, ports.listen)
	mux.HandleFunc("POST "+guest.CallAccept, ports.accept)
	query(mux, guest.CallActivity, func(_ context.Context, q guest.ActivityQuery) (*guest.Activity, error) {
		return new(a.activity.report(q)), nil
	})
	return mux
}

func (a *agent) wake(ctx context.Context, w guest.Wake) error {
	if err := errors.Join(a.setClock(w.UnixNano), a.reseed(w.Entropy)); err != nil {
		return err
	}
	a.peers.dropOthers(ctx)
	a.cache.restored()
	if w.Spare != nil {
		if err := a.resizer.leave(*w.Spare); err != nil {
			return err
		}
	}
	a.mu.Lock()
	if w.Env[guest.IDVariable] != a.env[guest.IDVariable] {
		a.activity.reset()
	}
	maps.Copy(a.env, w.Env)
	a.mu.Unlock()
	// The host decides what a guest can reach, so a sandbox is safe to run whatever fails here.
	if err := a.volumes.wake(ctx, w.Volumes); err != nil {
		a.activity.log("the mounts of volumes were not all renewed: %v", err)
	}
	if w.StayFrozen {
		return nil
	}
	return a.freezer.thaw("")
}

func setClock(unixNano int64) error {
	now := unix.NsecToTimespec(unixNano)
	return unix.ClockSettime(unix.CLOCK_REALTIME, &now)
}

// reseed makes the kernel's generator start afresh at once. Only adding entropy would leave
// the copies of a VM with the same random bytes for up to a minute.
func reseed(urandom int, entropy []byte) error {
	info := struct {
		bits, size int32
		data       [64]byte
	}{}
	info.size = int32(copy(info.data[:], entropy))
	info.bits = info.size * 8
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(urandom), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info))); errno != 0 {
		return fmt.Errorf("add entropy: %w", errno)
	}
	if err := unix.IoctlSetInt(urandom, unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed: %w", err)
	}
	return nil
}
