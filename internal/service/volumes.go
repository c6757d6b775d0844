package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/localrpc"
	"agentenv/internal/pace"
	"agentenv/internal/volumes"
	"agentenv/internal/volumestore"
)

const (
	// createTime is far longer than the making of a volume takes. One that is unfinished after it was interrupted.
	createTime = 5 * time.Minute
	// usageTime is how long a list waits for a node to say how full its volumes are.
	usageTime = 2 * time.Second
)

// VolumeFiles is the part of the volume service that Volumes uses. volumestore.Client documents the methods.
type VolumeFiles interface {
	Create(ctx context.Context, id string, limitBytes int64) error
	Delete(ctx context.Context, id string) error
	List(context.Context) (map[string]int64, error)
	DialNFS(ctx context.Context, id string) (net.Conn, error)
}

// Volumes keeps the records of volumes and their files in step. A volume's files are on one node, its home.
type Volumes struct {
	*volumes.Catalog
	Files          VolumeFiles
	DefaultSizeMiB int
	// These three are nil on a host that is not in a cluster. Ready fails until the node knows the cluster's volumes.
	View  *cluster.View
	Peers *cluster.Client
	Ready func() error

	// sizing makes the last size on record the last that the volume service is told.
	sizing sync.Mutex
}

func (s *Volumes) self() string {
	if s.View == nil {
		return ""
	}
	return s.View.State.Self
}

// Find returns a volume that the caller owns.
func (s *Volumes) Find(who auth.Caller, id string) (volumes.Volume, error) {
	v, err := s.Get(id)
	if err != nil || !who.Owns(v.Team) {
		return volumes.Volume{}, volumes.NotFound(id)
	}
	return v, nil
}

// Exists reports whether a volume can still be mounted, now or when its node is back.
func (s *Volumes) Exists(id string) bool {
	v, err := s.Get(id)
	if err != nil {
		return false
	}
	_, err = s.Home(v)
	return !errors.Is(err, ErrVolumeLost)
}

// Visible returns the caller's volumes, which on the local socket are those of all teams.
func (s *Volumes) Visible(who auth.Caller) []volumes.Volume {
	if !who.Local {
		return s.List(who.Team)
	}
	return slices.DeleteFunc(s.All(), func(v volumes.Volume) bool { return v.State != volumes.Ready })
}

// Home returns the node that has a volume's files. It fails for one that is away, whose name it still returns.
func (s *Volumes) Home(v volumes.Volume) (cluster.Peer, error) {
	if s.View == nil {
		return cluster.Peer{Self: true}, nil
	}
	s.View.RLock()
	defer s.View.RUnlock()
	node := s.View.State.Nodes[v.Node]
	switch {
	case v.Node == s.self() || node.Alive():
		return s.View.State.Peer(node), nil
	case node.Listed():
		return s.View.State.Peer(node), localrpc.Outage("the volume %s is on the node %s, which is lost; it is back when that is", v.Name, node.Name)
	}
	return cluster.Peer{}, fmt.Errorf("%w: the volume %s was on a node that has been removed, and can only be deleted", ErrVolumeLost, v.Name)
}

// ErrVolumeLost means that a volume's files are gone for good.
var ErrVolumeLost = errors.New("lost")

// Create makes a volume on this node. A size of zero is the default, or what the quota leaves of that.
func (s *Volumes) Create(ctx context.Context, team, name string, sizeMiB int) (volumes.Volume, error) {
	v, err := s.Begin(team, name, s.self(), cmp.Or(sizeMiB, s.Fit(team, s.DefaultSizeMiB)))
	if err != nil {
		return v, err
	}
	if err = s.Files.Create(ctx, v.ID, int64(v.SizeMiB)<<20); err == nil {
		var ready volumes.Volume
		if ready, err = s.Finish(v.ID); err == nil {
			return ready, nil
		}
	}
	_ = s.MarkDeleted(v.ID, volumes.Creating) // or else a sweep does this later
	return v, err
}

// Resize changes the size of a volume whose home this node is. One that then holds too much takes no more until files are deleted.
func (s *Volumes) Resize(ctx context.Context, id string, sizeMiB int) (volumes.Volume, error) {
	s.sizing.Lock()
	defer s.sizing.Unlock()
	used, err := s.Files.List(ctx)
	if err != nil {
		return volumes.Volume{}, err
	}
	if _, found := used[id]; !found { // an empty folder must not take their place
		return volumes.Volume{}, fmt.Errorf("%w: the volume's files are missing; run agentenv fsck", ErrVolumeLost)
	}
	v, err := s.Catalog.Resize(id, sizeMiB)
	if err != nil {
		return v, err
	}
	return v, s.Files.Create(context.WithoutCancel(ctx), id, int64(sizeMiB)<<20)
}

// Delete ends a volume at once. If its home is another node, that deletes the files soon, or when it is back.
func (s *Volumes) Delete(ctx context.Context, id string) error {
	if err := s.MarkDeleted(id, volumes.Ready); err != nil {
		return err
	}
	_ = s.Sweep(ctx) // a later one tries again
	return nil
}

// HasAny reports whether a team has a volume.
func (s *Volumes) HasAny(team string) bool { return len(s.List(team)) > 0 }

// DeleteAll deletes a team's volumes, for as long as wanted says so.
func (s *Volumes) DeleteAll(team string, wanted func() bool) error {
	for _, v := range s.List(team) {
		if !wanted() {
			break
		}
		if err := s.MarkDeleted(v.ID, volumes.Ready); err != nil && !errors.Is(err, auth.ErrNotFound) {
			return err
		}
	}
	return nil
}

// Sweep deletes this node's files of deleted and unfinished volumes, and then their records.
func (s *Volumes) Sweep(ctx context.Context) (err error) {
	s.sizing.Lock()
	defer s.sizing.Unlock()
	for _, v := range s.All() {
		if v.State == volumes.Ready || v.State == volumes.Creating && time.Since(v.CreatedAt) < createTime {
			continue
		}
		if home, away := s.Home(v); home.Self || errors.Is(away, ErrVolumeLost) {
			err = errors.Join(err, s.erase(ctx, v, home.Self))
		}
	}
	return err
}

func (s *Volumes) erase(ctx context.Context, v volumes.Volume, here bool) error {
	if v.State == volumes.Creating {
		if err := s.MarkDeleted(v.ID, volumes.Creating); err != nil {
			return err
		}
	}
	if here {
		if err := s.Files.Delete(ctx, v.ID); err != nil {
			return err
		}
	}
	return s.Forget(v.ID)
}

// Run sweeps until ctx ends.
func (s *Volumes) Run(ctx context.Context) {
	for pace.Sleep(ctx, sweepInterval) {
		if err := s.Sweep(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot delete the files of a deleted volume; trying again soon", "error", err)
		}
	}
}

// Usage returns the bytes that volumes hold, by ID. It lacks those whose home does not answer.
func (s *Volumes) Usage(ctx context.Context, list ...volumes.Volume) map[string]int64 {
	ctx, cancel := context.WithTimeout(ctx, usageTime)
	defer cancel()
	var wg sync.WaitGroup
	var mu sync.Mutex
	all, asked := map[string]int64{}, map[string]bool{}
	for _, v := range list {
		home, err := s.Home(v)
		if err != nil || asked[v.Node] {
			continue
		}
		asked[v.Node] = true
		wg.Go(func() {
			var used map[string]int64
			if home.Self {
				used, _ = s.Files.List(ctx)
			} else {
				_ = s.Peers.Call(ctx, home, cluster.CallVolumeUsage, nil, &used)
			}
			mu.Lock()
			defer mu.Unlock()
			maps.Copy(all, used)
		})
	}
	wg.Wait()
	return all
}

// Dial connects a guest to a volume's NFS server, on whichever node that is. For a volume that is gone, every call fails.
func (s *Volumes) Dial(ctx context.Context, id, client string) (net.Conn, error) {
	conn, err := s.dialHome(ctx, id)
	if errors.Is(err, fs.ErrNotExist) && (s.Ready == nil || s.Ready() == nil) {
		return volumestore.DialGone(), nil
	} else if err != nil {
		return nil, err
	}
	if err := volumestore.Introduce(conn, client); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (s *Volumes) dialHome(ctx context.Context, id string) (net.Conn, error) {
	v, err := s.Get(id)
	if err != nil {
		return nil, localrpc.NotFound("%v", err)
	}
	home, err := s.Home(v)
	switch {
	case errors.Is(err, ErrVolumeLost):
		return nil, errors.Join(err, fs.ErrNotExist)
	case err != nil:
		return nil, err
	case home.Self:
		return s.Files.DialNFS(ctx, id)
	}
	return s.Peers.Upgrade(ctx, home, cluster.CallVolume, id)
}
