// Package fakeetcd is the part of etcd that a cluster uses, in memory, so that it can run on a fake clock. It is for tests only.
package fakeetcd

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"
)

// Server is one etcd.
type Server struct {
	mu sync.Mutex
	// changed is broadcast after each revision, and whenever a client may have become reachable.
	changed  *sync.Cond
	down     bool
	revision int64
	keys     map[string]*mvccpb.KeyValue
	// history has the events since the revision compacted.
	history   []*etcd.Event
	compacted int64
	leases    map[int64]*lease
	lastLease int64
}

type lease struct {
	ttl   time.Duration
	timer *time.Timer
}

// New returns an empty etcd.
func New() *Server {
	s := &Server{revision: 1, keys: map[string]*mvccpb.KeyValue{}, leases: map[int64]*lease{}}
	s.changed = sync.NewCond(&s.mu)
	return s
}

// SetDown starts or ends an outage. As in etcd, no lease runs out during one, and all start afresh after it.
func (s *Server) SetDown(down bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.down = down
	for _, l := range s.leases {
		l.timer.Stop()
		if !down {
			l.timer.Reset(l.ttl)
		}
	}
	s.changed.Broadcast()
}

// Compact forgets all past changes, so that a watcher who lacks any has to read everything again.
func (s *Server) Compact() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.history, s.compacted = nil, s.revision
}

// Keys lists those with a prefix.
func (s *Server) Keys(prefix string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.keys)), func(key string) bool { return !strings.HasPrefix(key, prefix) })
}

// Put writes a key from outside.
func (s *Server) Put(key, value string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.put(&pb.PutRequest{Key: []byte(key), Value: []byte(value)})
	s.commit()
}

// commit ends a transaction, whose changes all have the next revision.
func (s *Server) commit() *pb.ResponseHeader {
	if n := len(s.history); n > 0 && s.history[n-1].Kv.ModRevision > s.revision {
		s.revision++
		s.changed.Broadcast()
	}
	return &pb.ResponseHeader{Revision: s.revision}
}

func (s *Server) put(r *pb.PutRequest) {
	kv := &mvccpb.KeyValue{Key: r.Key, Value: r.Value, Lease: r.Lease, ModRevision: s.revision + 1}
	s.keys[string(r.Key)] = kv
	s.history = append(s.history, &etcd.Event{Type: mvccpb.PUT, Kv: kv})
}

func (s *Server) delete(key string) {
	if s.keys[key] != nil {
		delete(s.keys, key)
		s.history = append(s.history, &etcd.Event{Type: mvccpb.DELETE, Kv: &mvccpb.KeyValue{Key: []byte(key), ModRevision: s.revision + 1}})
	}
}

// read ignores the limit, so every read is one page.
func (s *Server) read(r *pb.RangeRequest) *pb.RangeResponse {
	found := &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: s.revision}}
	if kv := s.keys[string(r.Key)]; kv != nil {
		found.Kvs = append(found.Kvs, kv)
	}
	if len(r.RangeEnd) == 0 {
		return found
	}
	for _, key := range slices.Sorted(maps.Keys(s.keys)) {
		if key > string(r.Key) && key < string(r.RangeEnd) {
			found.Kvs = append(found.Kvs, s.keys[key])
		}
	}
	return found
}

func (s *Server) holds(c *pb.Compare) bool {
	kv := cmp.Or(s.keys[string(c.Key)], new(mvccpb.KeyValue))
	switch {
	case c.Result != pb.Compare_EQUAL:
	case c.Target == pb.Compare_MOD:
		return kv.ModRevision == c.GetModRevision()
	case c.Target == pb.Compare_LEASE:
		return kv.Lease == c.GetLease()
	case c.Target == pb.Compare_VALUE:
		return kv.Key != nil && bytes.Equal(kv.Value, c.GetValue())
	}
	panic(fmt.Sprint("fakeetcd lacks the comparison ", c))
}

func (s *Server) transact(r *pb.TxnRequest) (*pb.TxnResponse, error) {
	result, ops := &pb.TxnResponse{Succeeded: true}, r.Success
	if slices.ContainsFunc(r.Compare, func(c *pb.Compare) bool { return !s.holds(c) }) {
		result.Succeeded, ops = false, r.Failure
	}
	if slices.ContainsFunc(ops, func(op *pb.RequestOp) bool {
		id := op.GetRequestPut().GetLease()
		return id != 0 && s.leases[id] == nil
	}) {
		return nil, rpctypes.ErrLeaseNotFound
	}
	for _, op := range ops {
		answer := new(pb.ResponseOp)
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			answer.Response = &pb.ResponseOp_ResponseRange{ResponseRange: s.read(op.RequestRange)}
		case *pb.RequestOp_RequestPut:
			s.put(op.RequestPut)
		case *pb.RequestOp_RequestDeleteRange:
			s.delete(string(op.RequestDeleteRange.Key))
		case *pb.RequestOp_RequestTxn:
			if _, err := s.transact(op.RequestTxn); err != nil {
				return nil, err
			}
		}
		result.Responses = append(result.Responses, answer)
	}
	return result, nil
}

func (s *Server) grant(ttl time.Duration) int64 {
	s.lastLease++
	id := s.lastLease
	s.leases[id] = &lease{ttl, time.AfterFunc(ttl, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.leases, id)
		for key, kv := range s.keys {
			if kv.Lease == id {
				s.delete(key)
			}
		}
		s.commit()
	})}
	return id
}
