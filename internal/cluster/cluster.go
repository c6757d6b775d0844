// Package cluster joins hosts through etcd: membership on leases, who owns each sandbox, the tables that all
// share, and where a sandbox starts. Every node follows all of that in memory, and so can answer for any other.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"agentenv/internal/auth"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/ids"
	"agentenv/internal/keyed"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

// formatVersion covers the keys in etcd, their values, and the calls between nodes.
const formatVersion = 1

// The tables in etcd. A key is the prefix, a table, a slash and a name.
const (
	metaTable      = "meta"
	membersTable   = "nodes"
	presenceTable  = "alive" // on each node's lease
	drainingTable  = "draining"
	sandboxesTable = "sandboxes"
	snapshotsTable = "snapshots"
	holdsTable     = "holds" // SNAPSHOT/NODE
	// insistingTable has the uploads that sweeps are to wait for.
	insistingTable = "insisting"
	buildersTable  = "builders"
	// loadsTable has no values. A start under a team's quota rewrites its key, so that two cannot both take the last place.
	loadsTable = "loads"

	formatKey = metaTable + "/format"
	// clockKey is written with every change, so that one read tells how far a node has to follow.
	clockKey = metaTable + "/clock"
	// sweptKey is written as a sweep begins, and sweepingKey exists until it ends.
	sweptKey, sweepingKey = metaTable + "/swept", metaTable + "/sweeping"
)

// Config is the settings of a node.
type Config struct {
	Name string
	// Address is where the other nodes reach this one.
	Address   string
	Endpoints []string
	Prefix    string
	Lease     time.Duration
	TLS       Files
}

// Parts is the rest of the node.
type Parts struct {
	Sandboxes *sandbox.Manager
	Collector *sandbox.Collector
	Archive   *archive.Archive
	Quota     func(team string) auth.Quota
	// VMM returns what the node runs, or why it can start nothing.
	VMM func(context.Context) (string, error)
	// Absorb moves to the cluster what the node had on its own, besides its sandboxes.
	Absorb func(context.Context) error
	// Entered is called each time that the node has agreed with the cluster on what it owns.
	Entered func(context.Context)
}

// Membership is what a node keeps on its own disk.
type Membership struct {
	// Node is the ID of this data folder. A name can pass to another.
	Node string `json:"node"`
	// Cluster is set once all the node's sandboxes have been published. From then on one that etcd lacks has been killed.
	Cluster string `json:"cluster,omitempty"`
	// Session is the lease under which it last agreed with the cluster, and Jury who can vouch for that.
	Session int64   `json:"session,omitempty"`
	Jury    []Juror `json:"jury"`
}

const membershipKey = "self"

// MembershipTable is where that is recorded.
func MembershipTable(db *records.DB) records.Table[Membership] {
	return records.NewTable[Membership](db, "membership")
}

// Leave refuses to run a node's data folder on its own, which would serve sandboxes that may have moved and sweep the cluster's bucket.
func Leave(db *records.DB) error {
	rows, err := MembershipTable(db).All()
	if rows[membershipKey].Session != 0 || rows[membershipKey].Cluster != "" {
		return errors.New("this data folder is a node of a cluster, so the settings need their [cluster] section back")
	}
	return err
}

// Cluster is one node's part in a cluster.
type Cluster struct {
	Config
	Parts
	id        string
	table     records.Table[Membership]
	client    *etcd.Client
	transport *http.Transport
	mirror
	state   state
	session session
	pending pending
	kills   kills
	// owning has a lock for each sandbox, held while its entry and its record may differ, and one for each team's quota.
	owning keyed.Locks
}

// New makes no call to etcd, which may be down.
func New(db *records.DB, config Config) (*Cluster, error) {
	config.Prefix = strings.TrimSuffix(config.Prefix, "/") + "/"
	c := &Cluster{Config: config, table: MembershipTable(db)}
	rows, err := c.table.All()
	if err != nil {
		return nil, err
	}
	if c.session.saved = rows[membershipKey]; c.session.saved.Node == "" {
		if err := c.save(func(m *Membership) { m.Node = ids.New() }); err != nil {
			return nil, err
		}
	}
	c.id, c.session.entered = c.session.saved.Node, make(chan struct{})
	c.kills.table = KillTable(db)
	if c.kills.ids, err = c.kills.table.All(); err != nil {
		return nil, err
	}
	c.pending = pending{ids: maps.Clone(c.kills.ids), wake: make(chan struct{}, 1)}
	c.followAll()
	clientTLS, err := config.TLS.client()
	if err != nil {
		return nil, err
	}
	c.transport = newTransport(clientTLS.Clone())
	// A node must be back within its lease, so the wait between tries stays short.
	retry := grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}, MinConnectTimeout: 3 * time.Second})
	if c.client, err = etcd.New(etcd.Config{
		Endpoints: config.Endpoints, TLS: clientTLS, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{retry},
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: callLimit,
	}); err != nil {
		return nil, fmt.Errorf("cluster.etcd: %w", err)
	}
	return c, nil
}

// Run takes part in the cluster until ctx ends. It leaves its lease to run out, so that a restart is no loss.
func (c *Cluster) Run(ctx context.Context) {
	defer c.client.Close()
	var wg sync.WaitGroup
	wg.Go(func() { c.follow(ctx) })
	wg.Go(func() { c.keepLease(ctx) })
	wg.Go(func() { c.keepVouched(ctx) })
	wg.Go(func() { c.keepInOrder(ctx) })
	wg.Go(func() { c.keepTidy(ctx) })
	wg.Wait()
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
