package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"golang.org/x/sync/semaphore"

	"agentenv/internal/guest"
	"agentenv/internal/pace"
	"agentenv/internal/pipe"
)

// maxVolumeConns bounds a guest's connections to one volume. Its kernel needs one, and a second while it replaces that.
const maxVolumeConns = 8

// Links is what a guest gets from the host besides its network.
type Links struct {
	Volumes []guest.VolumeMount
	// DialVolume connects to a volume's NFS server.
	DialVolume func(ctx context.Context, id string) (net.Conn, error)
	// Trust, if set, installs the CA for header rules.
	Trust func(context.Context, *guest.Client) error
}

// ServeVolumes carries the guest's connections to its volumes, until the VM ends. The bytes are not looked at.
func (vm *VM) ServeVolumes(links Links) error {
	ctx := vm.Life()
	for _, mount := range links.Volumes {
		l, err := vm.slot.ListenAtGateway(mount.Port)
		if err != nil {
			return fmt.Errorf("listen for the volume at %s: %w", mount.Path, err)
		}
		context.AfterFunc(ctx, func() { _ = l.Close() })
		go relayVolume(ctx, l, func() (net.Conn, error) { return links.DialVolume(ctx, mount.ID) })
	}
	return nil
}

func relayVolume(ctx context.Context, l net.Listener, dial func() (net.Conn, error)) {
	room := semaphore.NewWeighted(maxVolumeConns)
	for {
		conn, err := l.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors
			pace.Sleep(ctx, 100*time.Millisecond)
		case !room.TryAcquire(1):
			pipe.Abort(conn)
		default:
			go func() {
				defer room.Release(1)
				server, err := dial()
				if err != nil { // the guest's kernel tries again
					slog.Debug("a guest cannot reach its volume", "error", err)
					pipe.Abort(conn)
					return
				}
				pipe.Join(ctx, conn, server)
			}()
		}
	}
}

// attach has a guest whose root is mounted take up its links.
func (links Links) attach(ctx context.Context, vm *VM) error {
	if links.Trust != nil {
		if err := vm.Call(ctx, links.Trust); err != nil {
			return fmt.Errorf("install the CA for header rules: %w", err)
		}
	}
	if len(links.Volumes) == 0 {
		return nil
	}
	return vm.Call(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.MountVolumes(ctx, links.Volumes) })
}
