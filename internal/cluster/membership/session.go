package membership

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"

	"agentenv/internal/cluster"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/localrpc"
	"agentenv/internal/pace"
)

// ErrLeaseLost refuses a write that was planned under a lease which has since ended.
var ErrLeaseLost = mirror.Outage("this node's lease has run out")

// Session is a node's standing in the cluster: its lease, and whether it may serve.
type Session struct {
	Identity *Identity
	view     *cluster.View
	ttl      time.Duration
	// leaseChanged is notified when there is a new lease to enter the cluster under.
	leaseChanged pace.Signal
	// entered is closed once this process has first entered the cluster.
	entered chan struct{}

	mu sync.Mutex
	// lease is the one that is being renewed. enteredLease is the last under which this process has checked what it owns.
	lease, enteredLease int64
	renewedAt           time.Time
	// The node may serve until servingUntil, at which fence ends the context serving.
	servingUntil time.Time
	serving      context.Context
	stopServing  context.CancelFunc
	fence        *time.Timer
	// trouble is what last kept the node out of the cluster.
	trouble error
}

// NewSession returns the session of a node that has not entered its cluster yet. ttl is the life of its lease.
func NewSession(identity *Identity, view *cluster.View, ttl time.Duration) *Session {
	return &Session{Identity: identity, view: view, ttl: ttl, leaseChanged: pace.NewSignal(), entered: make(chan struct{})}
}

// serveUntilLocked moves the fence, but never closer.
func (s *Session) serveUntilLocked(until time.Time) {
	if !until.After(s.servingUntil) || !until.After(time.Now()) {
		return
	}
	s.servingUntil = until
	if s.fence == nil || !s.fence.Stop() {
		s.serving, s.stopServing = context.WithCancel(context.Background())
	}
	stopServing := s.stopServing
	s.fence = time.AfterFunc(time.Until(until), func() {
		stopServing()
		slog.Warn("this node serves no sandbox until it reaches etcd, or other nodes that cannot either")
	})
}

// Serving returns a context that lasts while this node may serve its sandboxes. No other node takes a running one until that has ended.
func (s *Session) Serving() (context.Context, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Now().Before(s.servingUntil) {
		return s.serving, nil
	}
	return nil, s.outsideErrorLocked()
}

func (s *Session) outsideErrorLocked() error {
	if s.trouble != nil {
		return localrpc.Outage("this node is out of its cluster: %v", s.trouble)
	}
	return localrpc.Outage("this node is entering its cluster")
}

// Ready fails until this process has entered the cluster once, and so has learned what the cluster holds.
func (s *Session) Ready() error {
	select {
	case <-s.entered:
		return nil
	default:
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.outsideErrorLocked()
	}
}

// AwaitReady waits a few seconds for Ready to succeed.
func (s *Session) AwaitReady(ctx context.Context) {
	select {
	case <-s.entered:
	case <-time.After(2 * mirror.CallLimit):
	case <-ctx.Done():
	}
}

// Healthy fails unless the node is ready and may serve.
func (s *Session) Healthy() error {
	if _, err := s.Serving(); err != nil {
		return err
	}
	return s.Ready()
}

// Refresh must come before a request is answered. While etcd is down, the node goes by what it last heard.
func (s *Session) Refresh() error {
	if err := s.Healthy(); err != nil {
		return err
	}
	_ = s.view.Sync()
	return nil
}

// GuardLocked returns the condition that etcd still has the lease under which the node entered. The caller has locked the view.
func (s *Session) GuardLocked() ([]etcd.Cmp, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	guard, err := LeaseGuardLocked(s.view, s.enteredLease)
	if err != nil {
		return nil, s.outsideErrorLocked()
	}
	return guard, nil
}

// LeaseGuardLocked returns the condition that this node is present under a lease. The caller has locked the view.
func LeaseGuardLocked(view *cluster.View, lease int64) ([]etcd.Cmp, error) {
	self := view.State.Nodes[view.State.Self]
	if !self.Alive() || self.Presence.Session != lease {
		return nil, ErrLeaseLost
	}
	return view.OnLease(mirror.Key(cluster.PresenceTable, self.ID), lease), nil
}

// setTrouble logs only a change of what stands in the node's way.
func (s *Session) setTrouble(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil && (s.trouble == nil || s.trouble.Error() != err.Error()) {
		slog.Warn("cannot take part in the cluster", "error", err)
	} else if err == nil && s.trouble != nil {
		slog.Info("taking part in the cluster again")
	}
	s.trouble = err
}

func (s *Session) leases() (current, entered int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lease, s.enteredLease
}

// startServing follows the check of what the node owns under a lease.
func (s *Session) startServing(lease int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.enteredLease = lease
	if s.lease == lease {
		s.serveUntilLocked(s.renewedAt.Add(s.ttl / 2))
	}
}

// keepLease renews the lease, and takes a new one if it has run out. It starts with that of the last process, so a quick restart is no loss.
func (s *Session) keepLease(ctx context.Context) {
	for lease := s.Identity.Record().Session; ctx.Err() == nil; {
		began := time.Now()
		renewed, ttl, err := s.renew(ctx, lease)
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			lease = 0
			continue
		}
		s.view.SetDown(err != nil)
		if err != nil {
			if ctx.Err() == nil {
				s.setTrouble(mirror.Outage(err))
			}
			pace.Sleep(ctx, 200*time.Millisecond)
			continue
		}
		lease = renewed
		s.noteRenewal(lease, began, ttl)
		pace.Sleep(ctx, min(s.ttl, ttl)/5)
	}
}

// renew takes a new lease in place of 0.
func (s *Session) renew(ctx context.Context, lease int64) (renewed int64, ttl time.Duration, err error) {
	ctx, cancel := context.WithTimeout(etcd.WithRequireLeader(ctx), min(mirror.CallLimit, s.ttl/3))
	defer cancel()
	if lease == 0 {
		granted, err := s.view.Client.Grant(ctx, int64(s.ttl.Seconds()))
		if err != nil {
			return 0, 0, err
		}
		return int64(granted.ID), time.Duration(granted.TTL) * time.Second, nil
	}
	kept, err := s.view.Client.KeepAliveOnce(ctx, etcd.LeaseID(lease))
	if err != nil {
		return 0, 0, err
	}
	return lease, time.Duration(kept.TTL) * time.Second, nil
}

// noteRenewal counts from when the call began, since etcd may have started the lease's clock at any time after that.
func (s *Session) noteRenewal(lease int64, began time.Time, ttl time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lease != lease {
		s.leaseChanged.Notify()
	}
	s.lease, s.renewedAt = lease, began
	if s.enteredLease == lease {
		s.serveUntilLocked(began.Add(ttl))
	}
}
