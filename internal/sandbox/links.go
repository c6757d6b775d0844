package sandbox

import (
	"context"
	"fmt"
	"net"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/vmunit/network"
)

// Mount is a volume in a sandbox.
type Mount struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	Path string `json:"path"`
}

// Exits serves header rules and proxies.
type Exits interface {
	Exit(*Sandbox) network.Exit
	// Trust gives a guest the CA that signs for its rules' hosts.
	Trust(context.Context, *guest.Client) error
}

// Volumes reaches volumes by their IDs.
type Volumes interface {
	Exists(id string) bool
	// Dial connects a guest to a volume. client stays the same for as long as the guest may repeat a call whose answer it has missed.
	Dial(ctx context.Context, id, client string) (net.Conn, error)
}

// EgressOf returns a sandbox's policy, ready to be enforced.
func (m *Manager) EgressOf(s Sandbox) network.Egress {
	if len(s.Egress.Rules) > 0 || s.Egress.Proxy != nil {
		s.Egress.Exit = m.Exits.Exit(&s)
	}
	return s.Egress
}

// linksOf leaves out the volumes that have been deleted, so that the sandbox still starts. With all, it keeps them.
func (m *Manager) linksOf(s Sandbox, all bool) engine.Links {
	// After a rollback the guest numbers its calls as it has done once before, and they must not pass for repeats.
	links := engine.Links{DialVolume: func(ctx context.Context, id string) (net.Conn, error) {
		return m.Volumes.Dial(ctx, id, fmt.Sprintf("%s.%d", s.ID, s.Rollbacks))
	}}
	if len(s.Egress.Rules) > 0 {
		links.Trust = m.Exits.Trust
	}
	for i, mount := range s.Mounts {
		if all || m.Volumes.Exists(mount.ID) {
			links.Volumes = append(links.Volumes, guest.VolumeMount{ID: mount.ID, Path: mount.Path, Port: network.FirstVolumePort + i})
		}
	}
	return links
}
