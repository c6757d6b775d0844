package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

// A call to a volume waits for as long as the host takes to come back. These bound what the agent itself waits for.
const (
	freezeFlushLimit = 5 * time.Second
	fullFlushLimit   = 10 * time.Second
	unmountLimit     = 2 * time.Second
)

// volumeOptions make every open, stat and listing ask the host (actimeo), while content stays cached for as long as it is unchanged.
// A lost connection is tried again at least every ten seconds (timeo and retrans), and no call fails meanwhile (hard).
// A write is not widened to its page, which may lack what another sandbox has added (noalignwrite).
const volumeOptions = "vers=3,proto=tcp,mountproto=tcp,sec=sys,hard,timeo=50,retrans=1,actimeo=0,noalignwrite," +
	"rsize=262144,wsize=262144,noacl,nosharecache,noresvport"

// volumes are the sandbox's mounts. While there are none, no method does any work.
type volumes struct {
	gateway netip.Addr
	proc    *os.Root
	// mounting is taken by one call that mounts or unmounts at a time.
	mounting, syncing turn

	mu      sync.Mutex
	mounted []*volume
}

type volume struct {
	guest.VolumeMount
	// top is held open, since reaching it by its path would wait for the host.
	top      int
	device   string
	flushing turn
}

// turn keeps calls that hang in the kernel from piling up.
type turn chan struct{}

// run waits for the turn and then for do, but only until ctx ends. do keeps the turn until it returns.
func (t turn) run(ctx context.Context, do func() error) error {
	select {
	case t <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	done := make(chan error, 1)
	go func() {
		defer func() { <-t }()
		done <- do()
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func newVolumes(k kernel) *volumes {
	return &volumes{gateway: k.network.gateway, proc: k.proc, mounting: make(turn, 1), syncing: make(turn, 1)}
}

func (v *volumes) list() []*volume {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Clone(v.mounted)
}

func (v *volumes) serveMount(w http.ResponseWriter, r *http.Request) {
	var wanted []guest.VolumeMount
	err := json.NewDecoder(r.Body).Decode(&wanted)
	if err == nil {
		err = v.mounting.run(r.Context(), func() error { return v.mountAll(wanted) })
	}
	switch {
	case errors.Is(err, fs.ErrInvalid):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	default:
		w.WriteHeader(http.StatusNoContent)
	}
}

func (v *volumes) mountAll(wanted []guest.VolumeMount) error {
	for _, m := range wanted {
		all := v.list()
		if at := slices.IndexFunc(all, func(have *volume) bool { return have.VolumeMount == m }); at >= 0 {
			if len(v.placesOf(m)) > 0 {
				continue
			}
			v.forget(all[at]) // the sandbox has detached it
		}
		if err := v.mount(m); err != nil {
			return fmt.Errorf("mount a volume at %s: %w", m.Path, err)
		}
	}
	return nil
}

func (v *volumes) source(m guest.VolumeMount) string { return v.gateway.String() + ":/" + m.ID }

func (v *volumes) mount(m guest.VolumeMount) error {
	target, err := makeMountPoint(m.Path)
	if err != nil {
		return err
	}
	done, err := refuseLocks(v.gateway)
	if err != nil {
		return err
	}
	defer done()
	options := fmt.Sprintf("%s,addr=%s,port=%d,mountaddr=%[2]s,mountport=%[3]d", volumeOptions, v.gateway, m.Port)
	if err := unix.Mount(v.source(m), target, "nfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return err
	}
	mounted := &volume{VolumeMount: m, flushing: make(turn, 1)}
	var stat unix.Stat_t
	if err = unix.Stat(target, &stat); err == nil {
		mounted.top, err = unix.Open(target, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return errors.Join(err, unix.Unmount(target, unix.MNT_DETACH))
	}
	mounted.device = fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	// By default the kernel reads less ahead than one call can carry.
	_ = writeControl("/sys/class/bdi/"+mounted.device+"/read_ahead_kb", "2048")
	// This loads the modules that reconnect needs, which would otherwise delay each resume.
	_, _ = netlink.SocketDiagTCP(unix.AF_INET)
	v.mu.Lock()
	defer v.mu.Unlock()
	v.mounted = append(v.mounted, mounted)
	return nil
}

// makeMountPoint returns the folder that a path leads to.
func makeMountPoint(path string) (target string, err error) {
	if err = os.MkdirAll(path, 0o755); err == nil {
		target, err = filepath.EvalSymlinks(path)
	}
	for _, errno := range []syscall.Errno{unix.ENOTDIR, unix.EEXIST, unix.ELOOP, unix.EROFS, unix.ENAMETOOLONG} {
		if errors.Is(err, errno) {
			return "", fmt.Errorf("%w: it cannot be made a folder: %w", fs.ErrInvalid, err)
		}
	}
	if err != nil {
		return "", err
	}
	return target, guest.CheckMountPath(target)
}

// place is one mount of a volume. The sandbox may have made more than the agent's.
type place struct{ device, path string }

var mountinfoEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

func (v *volumes) placesOf(m guest.VolumeMount) []place {
	table, _ := v.proc.ReadFile("self/mountinfo")
	return findPlaces(string(table), v.source(m), m.Port)
}

// findPlaces returns the latest mount first.
func findPlaces(mountinfo, source string, port int) (places []place) {
	for line := range strings.Lines(mountinfo) {
		mount, filesystem, _ := strings.Cut(strings.TrimSpace(line), " - ")
		m, f := strings.Split(mount, " "), strings.Split(filesystem, " ")
		// A mount of a folder in the volume has that folder at the end of its source.
		if len(m) > 4 && len(f) > 2 && strings.HasPrefix(f[1], source) && slices.Contains(strings.Split(f[2], ","), fmt.Sprint("port=", port)) {
			places = append(places, place{m[2], mountinfoEscapes.Replace(m[4])})
		}
	}
	slices.Reverse(places)
	return places
}

// wake removes the mounts that came with a snapshot and are not this sandbox's, and has the others reconnect.
func (v *volumes) wake(ctx context.Context, wanted []guest.VolumeMount) error {
	mounted := v.list()
	if len(mounted) == 0 {
		return nil
	}
	err := v.reconnect(mounted)
	var places []place
	for _, old := range slices.DeleteFunc(mounted, func(have *volume) bool { return slices.Contains(wanted, have.VolumeMount) }) {
		own := v.placesOf(old.VolumeMount)
		// Files that are still open there now fail. Otherwise they would wait for a port that nobody serves.
		for _, p := range append(own, place{device: old.device}) {
			_ = writeControl("/sys/fs/nfs/"+p.device+"/shutdown", "1")
		}
		places = append(places, own...)
		v.forget(old)
	}
	if len(places) == 0 {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, unmountLimit)
	defer cancel()
	return errors.Join(err, v.mounting.run(ctx, func() (err error) {
		for _, p := range places {
			err = errors.Join(err, unix.Unmount(p.path, unix.MNT_DETACH))
		}
		return err
	}))
}

func (v *volumes) forget(old *volume) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.mounted = slices.DeleteFunc(v.mounted, func(have *volume) bool { return have == old })
	// A flush may still be using it, and the last close can wait for the host.
	go func() { _ = old.flushing.run(context.Background(), func() error { return unix.Close(old.top) }) }()
}

// reconnect ends the kernel's connections to the host that was. It would otherwise wait on them until a timeout.
func (v *volumes) reconnect(mounted []*volume) error {
	sockets, err := netlink.SocketDiagTCP(unix.AF_INET)
	for _, s := range sockets {
		if s.ID.Destination.Equal(v.gateway.AsSlice()) && slices.ContainsFunc(mounted, func(m *volume) bool { return m.Port == int(s.ID.DestinationPort) }) {
			err = errors.Join(err, destroySocket(s.ID))
		}
	}
	return err
}

// flush sends the volumes what has been written to them, so that the copies of a capture do not each write it again.
func (v *volumes) flush(ctx context.Context) error {
	mounted := v.list()
	if len(mounted) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, freezeFlushLimit)
	defer cancel()
	var all sync.WaitGroup
	for _, m := range mounted {
		// The file's own fsync or close reports a failed write.
		all.Go(func() { _ = m.flushing.run(ctx, func() error { return unix.Syncfs(m.top) }) })
	}
	all.Wait()
	return ctx.Err()
}

// syncAll flushes every filesystem. If a volume holds that up, it makes sure of the guest's own disk alone.
func (v *volumes) syncAll(ctx context.Context) error {
	if len(v.list()) == 0 {
		unix.Sync()
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, fullFlushLimit)
	defer cancel()
	return flushWithin(ctx, v.syncing)
}

func flushWithin(ctx context.Context, t turn) error {
	if t.run(ctx, func() error { unix.Sync(); return nil }) == nil {
		return nil
	}
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.Syncfs(int(root.Fd()))
}
