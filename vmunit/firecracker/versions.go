package firecracker

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/mod/semver"

	"agentenv/internal/durable"
)

// VersionDir is a folder with every version of Firecracker that this host has run, because a snapshot loads only in the one that took it.
type VersionDir string

// Binary is the place of a version, such as 1.16.1.
func (s VersionDir) Binary(version string) string {
	return filepath.Join(string(s), "v"+version, "firecracker")
}

func (s VersionDir) newest() (binary string) {
	entries, _ := os.ReadDir(string(s)) // the folder may not exist yet
	var newest string
	for _, entry := range entries {
		path := filepath.Join(string(s), entry.Name(), "firecracker")
		if _, err := os.Stat(path); err == nil && semver.Compare(entry.Name(), newest) > 0 {
			newest = entry.Name()
			binary = path
		}
	}
	return binary
}

// Put stores a version's program, unless it is there.
func (s VersionDir) Put(version string, program []byte) error {
	path := s.Binary(version)
	if old, _ := os.ReadFile(path); bytes.Equal(old, program) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := durable.WriteFile(path, program, 0o755); err != nil {
		return err
	}
	return durable.SyncDir(string(s))
}

// Keep copies the operator's own binary into the folder, where replacing the original cannot affect it, and returns the copy's path.
func (s VersionDir) Keep(ctx context.Context, binary string) (string, error) {
	program, err := os.ReadFile(binary)
	if err != nil {
		return "", fmt.Errorf("read firecracker.binary: %w", err)
	}
	identity, _, err := probe(ctx, binary)
	if err != nil {
		return "", err
	}
	return s.Binary(identity.Version), s.Put(identity.Version, program)
}
