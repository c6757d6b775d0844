package daemon

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"

	"agentenv/httpapi"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/cluster/ownership"
	"agentenv/internal/cluster/placement"
	"agentenv/internal/engine"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
)

// clusterParts are those that only a node of a cluster has.
type clusterParts struct {
	name      string
	view      *cluster.View
	peers     *cluster.Client
	session   *membership.Session
	fencing   *membership.Fencing
	placer    *placement.Placer
	publisher *ownership.Publisher
	owner     *ownership.Owner
	router    *service.Router
}

// openSession makes no call to etcd, which may be down.
func (n *Node) openSession(context.Context) error {
	if n.Etcd == nil {
		return nil
	}
	identity, err := membership.OpenIdentity(n.DB)
	if err != nil {
		return err
	}
	s := n.Settings.Cluster
	host, _ := os.Hostname()
	view, peers := cluster.NewView(mirror.New(n.Etcd, s.Prefix), identity.Record().Node), cluster.NewClient(n.DialPeer)
	session := membership.NewSession(identity, view, seconds(s.LeaseSeconds))
	n.cluster = &clusterParts{name: cmp.Or(s.Name, strings.ToLower(host)), view: view, peers: peers, session: session, fencing: membership.NewFencing(session, peers)}
	return nil
}

func (n *Node) openPeers() (_ sandbox.Peers, err error) {
	c := n.cluster
	c.placer = &placement.Placer{View: c.view, Peers: c.peers, VMM: n.vmm}
	c.publisher, err = ownership.OpenPublisher(n.DB, c.view, c.session, n.Teams.Quota)
	return struct {
		*ownership.Publisher
		placement.Overflow
	}{c.publisher, placement.Overflow{Placer: c.placer, Archive: n.Archive}}, err
}

// vmm returns what the node runs, or why it can start nothing.
func (n *Node) vmm(ctx context.Context) (string, error) {
	if !n.Kernels.Installed() {
		return "", engine.ErrNotSetUp
	}
	identity, err := n.Launcher.Engine.Identity(ctx)
	return identity.String(), err
}

func (n *Node) member() *membership.Member {
	c := n.cluster
	suffix := "-" + strings.ReplaceAll(c.name, ".", "-")
	return &membership.Member{
		Name: c.name, Address: n.Settings.Cluster.Address, Session: c.session, Fencing: c.fencing, Owner: c.owner, Archive: n.Archive,
		Room: n.Admission.Room, VMM: n.vmm,
		MergeOwn: func(ctx context.Context) error {
			return errors.Join(
				n.Teams.MergeFrom(n.DB), n.Resolver.Maker.MergeFrom(ctx, n.DB, "-"+c.name),
				n.Exits.Vault.MergeFrom(n.DB), n.Exits.Secrets.MergeFrom(n.DB, suffix), n.VolumeService.MergeFrom(n.DB, c.view.State.Self, suffix),
			)
		},
		Entered: func(ctx context.Context) {
			n.Holds.Wake()
			n.resealKeyrings()
			n.resumeInterrupted(ctx)
		},
	}
}

func (n *Node) clusterAPI() *httpapi.Cluster {
	c := n.cluster
	if c == nil {
		return nil
	}
	return &httpapi.Cluster{
		Router: c.router, Nodes: membership.NewNodes(c.view), Fencing: c.fencing, Drainer: &ownership.Drainer{Owner: c.owner, Placer: c.placer}, Peers: c.peers,
	}
}
