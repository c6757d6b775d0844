package daemon

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
	"agentenv/internal/templates"
)

func bucketConfig(s *settings.Settings) (c bucket.Config, err error) {
	b := s.S3
	if b.URL == "" {
		return c, nil
	}
	read := func(name, path string) string {
		if path == "" {
			return ""
		}
		content, failed := os.ReadFile(path)
		if failed != nil {
			err = errors.Join(err, fmt.Errorf("read %s: %w", name, failed))
		}
		return strings.TrimSpace(string(content))
	}
	c = bucket.Config{
		URL: b.URL, Bucket: b.Bucket, Prefix: b.Prefix, Region: b.Region, AccessKey: b.AccessKey, Outage: time.Duration(b.OutageSeconds) * time.Second,
		SecretKey: read("s3.secret_key_file", b.SecretKeyFile), CAs: read("s3.ca_file", b.CAFile),
		Role: b.Role, RoleEndpoint: os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT"),
	}
	return c, err
}

// openCluster comes before the parts that follow the cluster's tables. It does not talk to etcd.
func (s *server) openCluster(ctx context.Context) (err error) {
	c := s.settings.Cluster
	if len(c.Etcd) == 0 {
		return cluster.Leave(s.db)
	}
	host, _ := os.Hostname()
	s.config.Cluster, err = cluster.New(s.db, cluster.Config{
		Name: cmp.Or(c.Name, strings.ToLower(host)), Address: c.Address, Endpoints: c.Etcd, Prefix: c.Prefix,
		Lease: time.Duration(c.LeaseSeconds) * time.Second, TLS: cluster.Files{CA: c.CAFile, Cert: c.CertFile, Key: c.KeyFile},
	})
	if err != nil {
		return err
	}
	l, err := s.config.Cluster.Listen(ctx)
	if err == nil {
		door := &httpapi.Door{Max: s.settings.Limits.MaxConnections}
		s.peers = tls.NewListener(door.Guard(l), s.config.Cluster.ServerTLS())
		s.onClose(func() { _ = l.Close() })
	}
	return err
}

// sharedParts opens the teams, and returns what ties sandboxes and templates to the cluster, if there is one.
func (s *server) sharedParts() (peers sandbox.Peers, shared *templates.Cluster, err error) {
	c := &s.config
	if c.Cluster == nil {
		c.Teams, err = auth.Open(s.db)
		return nil, nil, err
	}
	c.Collector.Ready = c.Cluster.Ready
	c.Teams, err = auth.OpenWith(cluster.Table[auth.Team](c.Cluster, "teams"), cluster.Table[auth.Key](c.Cluster, "keys"))
	return c.Cluster, &templates.Cluster{
		Keeper: cluster.Table[templates.Template](c.Cluster, "templates"), Sandboxes: c.Cluster,
		Upload: func(ctx context.Context, snapshot string) error { return c.Archive.Upload(ctx, snapshot) },
	}, err
}

func (s *server) openArchive(context.Context) error {
	c := &s.config
	b, err := bucket.Open(s.imageConfig.Bucket)
	if b == nil || err != nil {
		return cmp.Or(err, archive.Leave(s.db, s.settings.DataDir))
	}
	config := archive.Config{
		Bucket: b, Store: s.store, Images: s.images, Collector: c.Collector, DataDir: s.settings.DataDir, MaxLocal: int64(s.settings.S3.MaxLocalSize),
		// Well before new sandboxes are refused, or the cache that is to stand in has no room.
		MinFree: 2 * (int64(s.settings.Limits.MinFreeDiskMiB)<<20 + int64(s.settings.Cache.MinFree)),
	}
	if c.Cluster != nil {
		config.Ledger = c.Cluster.Ledger(c.Templates.EachSnapshot)
	}
	if c.Archive, err = archive.Open(s.db, config); err == nil {
		s.engine.Adopt = c.Archive.Adopt
	}
	return err
}

// worthKeeping visits the snapshots that cannot be made again. A cluster's templates are uploaded before they exist.
func (s *server) worthKeeping(visit func(snapshot string)) {
	for sb := range s.config.Sandboxes.Select(sandbox.Query{}) {
		for _, snapshot := range sb.Snapshots() {
			visit(snapshot)
		}
	}
	if s.config.Cluster == nil {
		s.config.Templates.EachSnapshot(visit)
	}
}

func (s *server) clusterParts() cluster.Parts {
	c := &s.config
	return cluster.Parts{
		Sandboxes: c.Sandboxes, Collector: c.Collector, Archive: c.Archive, Quota: c.Teams.Quota,
		VMM: func(ctx context.Context) (string, error) {
			if !c.Launcher.Installed() {
				return "", sandbox.ErrNotSetUp
			}
			identity, err := s.engine.Identity(ctx)
			return identity.String(), err
		},
		Absorb: func(ctx context.Context) error {
			return errors.Join(c.Teams.Absorb(s.db), c.Templates.Absorb(ctx, s.db, "-"+c.Cluster.Name))
		},
		Entered: func(ctx context.Context) {
			c.Collector.Wake()
			s.resumeInterrupted(ctx)
		},
	}
}

func (s *server) resumeInterrupted(ctx context.Context) {
	if err := s.config.Sandboxes.ResumeInterrupted(ctx); err != nil {
		slog.Error("not every sandbox could be resumed after the store's restart", "error", err)
	}
}

// finishUploads gives a server that is stopping a while to put its last pauses in the bucket.
func (s *server) finishUploads() {
	if s.config.Archive == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), controlGrace)
	defer cancel()
	for _, sb := range s.config.Sandboxes.List(func(sb *sandbox.Sandbox) bool { return sb.Snapshot != "" }) {
		for _, snapshot := range sb.Snapshots() {
			if err := s.config.Archive.Upload(ctx, snapshot); err != nil {
				slog.Warn("some pauses stay on this host alone until it starts again", "error", err)
				return
			}
		}
	}
}
