package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/settings"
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

// connectCluster opens the port for other nodes, and prepares the client of etcd. It waits for neither.
func (s *server) connectCluster(ctx context.Context) error {
	c := s.settings.Cluster
	if len(c.Etcd) == 0 {
		return membership.CheckStandalone(s.adapters.DB)
	}
	clientTLS, serverTLS, err := cluster.Files{CA: c.CAFile, Cert: c.CertFile, Key: c.KeyFile}.TLS()
	if err != nil {
		return err
	}
	s.adapters.DialPeer = cluster.PeerDialer(clientTLS.Clone())
	if s.adapters.Etcd, err = cluster.DialEtcd(c.Etcd, clientTLS); err != nil {
		return err
	}
	s.onClose(func() { _ = s.adapters.Etcd.Close() })
	_, port, _ := net.SplitHostPort(c.Address)
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", ":"+port)
	if err != nil {
		return fmt.Errorf("cluster.address: %w", err)
	}
	s.onClose(func() { _ = l.Close() })
	limiter := &httpapi.ConnLimiter{Max: s.settings.Limits.MaxConnections}
	s.peers = tls.NewListener(limiter.Limit(l), serverTLS)
	return nil
}

func (s *server) connectBucket(context.Context) (err error) {
	s.adapters.Bucket, err = bucket.Open(s.imageConfig.Bucket)
	if s.adapters.Bucket == nil && err == nil {
		return archive.CheckNotNeeded(s.adapters.DB, s.settings.DataDir)
	}
	return err
}
