package fakeetcd

import (
	"cmp"
	"context"
	"net"
	"sort"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"agentenv/internal/pace"
)

// Link is one client's way to the server. As with the real client, a call waits while the server cannot be reached.
type Link struct {
	// These supply the methods that a cluster does not call, which panic.
	pb.KVClient
	etcd.Lease
	etcd.Watcher

	server      *Server
	cut, closed bool // guarded by server.mu
}

// Connect returns a client, and the link that it uses.
func (s *Server) Connect() (*etcd.Client, *Link) {
	l := &Link{server: s}
	return &etcd.Client{KV: etcd.NewKVFromKVClient(l, nil), Lease: l, Watcher: l}, l
}

// SetCut starts or ends a partition between the client and the server.
func (l *Link) SetCut(cut bool) {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	l.cut = cut
	l.server.changed.Broadcast()
}

// Close makes every call fail at once.
func (l *Link) Close() error {
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	l.closed = true
	l.server.changed.Broadcast()
	return nil
}

// when runs fn, with the server locked, once that can be reached and ready is true.
func (l *Link) when(ctx context.Context, ready func() bool, fn func() error) error {
	s := l.server
	defer context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Broadcast()
	})()
	s.mu.Lock()
	defer s.mu.Unlock()
	for ctx.Err() == nil && !l.closed {
		if !s.down && !l.cut && ready() {
			return fn()
		}
		s.changed.Wait()
	}
	return cmp.Or(ctx.Err(), net.ErrClosed)
}

func (l *Link) call(ctx context.Context, fn func() error) error {
	return l.when(ctx, func() bool { return true }, fn)
}

func (l *Link) Range(ctx context.Context, r *pb.RangeRequest, _ ...grpc.CallOption) (found *pb.RangeResponse, err error) {
	err = l.call(ctx, func() error { found = l.server.read(r); return nil })
	return found, err
}

func (l *Link) Txn(ctx context.Context, r *pb.TxnRequest, _ ...grpc.CallOption) (result *pb.TxnResponse, err error) {
	err = l.call(ctx, func() (err error) {
		if result, err = l.server.transact(r); err == nil {
			result.Header = l.server.commit()
		}
		return err
	})
	return result, err
}

func (l *Link) Grant(ctx context.Context, seconds int64) (*etcd.LeaseGrantResponse, error) {
	granted := &etcd.LeaseGrantResponse{TTL: seconds}
	return granted, l.call(ctx, func() error {
		granted.ID = etcd.LeaseID(l.server.grant(time.Duration(seconds) * time.Second))
		return nil
	})
}

func (l *Link) KeepAliveOnce(ctx context.Context, id etcd.LeaseID) (*etcd.LeaseKeepAliveResponse, error) {
	kept := &etcd.LeaseKeepAliveResponse{ID: id}
	return kept, l.call(ctx, func() error {
		lease := l.server.leases[int64(id)]
		if lease == nil {
			return rpctypes.ErrLeaseNotFound
		}
		lease.timer.Reset(lease.ttl)
		kept.TTL = int64(lease.ttl.Seconds())
		return nil
	})
}

func (l *Link) KeepAlive(ctx context.Context, id etcd.LeaseID) (<-chan *etcd.LeaseKeepAliveResponse, error) {
	renewals := make(chan *etcd.LeaseKeepAliveResponse)
	go func() {
		defer close(renewals)
		for pace.Sleep(ctx, time.Second) {
			if _, err := l.KeepAliveOnce(ctx, id); err != nil {
				return
			}
		}
	}()
	return renewals, nil
}

// Watch sends the changes to all keys, whatever the prefix.
func (l *Link) Watch(ctx context.Context, key string, options ...etcd.OpOption) etcd.WatchChan {
	s, batches := l.server, make(chan etcd.WatchResponse)
	go func() {
		defer close(batches)
		for next := etcd.OpGet(key, options...).Rev(); ; {
			var batch etcd.WatchResponse
			if l.when(ctx, func() bool { return s.revision >= next }, func() error {
				if next <= s.compacted {
					batch.CompactRevision = s.compacted
				}
				first := sort.Search(len(s.history), func(i int) bool { return s.history[i].Kv.ModRevision >= next })
				batch.Events = s.history[first:]
				next = s.revision + 1
				return nil
			}) != nil {
				return
			}
			select {
			case batches <- batch:
			case <-ctx.Done():
				return
			}
		}
	}()
	return batches
}
