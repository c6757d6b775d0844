package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"agentenv/imagecache"
	"agentenv/imagecache/registry"
	"agentenv/internal/pace"
)

// dockerConfigVariable is how Docker's library and its helpers are told of the folder.
const dockerConfigVariable = "DOCKER_CONFIG"

// configureImages gives the image service its settings, which it cannot read itself.
func (s *server) configureImages(ctx context.Context) error {
	r := s.settings.Registries
	s.imageConfig = imagecache.Config{
		MaxBytes: int64(s.settings.Cache.MaxSize), MinFreeBytes: int64(s.settings.Cache.MinFree),
		Registries: registry.Config{PlainHTTP: r.PlainHTTP, Internal: r.Internal, Mirrors: r.Mirrors, Outage: time.Duration(r.OutageSeconds) * time.Second},
	}
	var err error
	if s.imageConfig.Bucket, err = bucketConfig(s.settings); err != nil {
		return err
	}
	if r.CAFile != "" {
		pem, err := os.ReadFile(r.CAFile)
		if err != nil {
			return fmt.Errorf("read registries.ca_file: %w", err)
		}
		s.imageConfig.Registries.CAs = string(pem)
	}
	if _, err := os.Stat(r.DockerConfig + "/."); err != nil {
		return fmt.Errorf("registries.docker_config must be a folder: %w", err)
	}
	if err := os.Setenv(dockerConfigVariable, cmp.Or(r.DockerConfig, os.Getenv(dockerConfigVariable), "/root/.docker")); err != nil {
		return err
	}
	if os.Getenv("HOME") == "" { // as in the unit, to which /root is read-only
		home := filepath.Join(s.settings.RunDir, "home")
		if err := errors.Join(mirrorHome("/root", home), os.Setenv("HOME", home)); err != nil {
			return fmt.Errorf("make a home for credential helpers: %w", err)
		}
	}
	return s.images.Configure(ctx, s.imageConfig)
}

// serveLogins answers the image service's questions for logins, and tells each new one what is in use.
func (s *server) serveLogins(ctx context.Context) {
	for ctx.Err() == nil {
		if s.images.Configure(ctx, s.imageConfig) == nil {
			s.node.Holds.Wake()
			_ = s.images.ServeLogins(ctx, imagecache.DockerLogin) // it ends with the service, which is logged
		}
		pace.Sleep(ctx, 200*time.Millisecond)
	}
}
