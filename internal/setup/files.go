// Package setup checks a host and fetches what sandboxes are made from: the kernel, the base system and Firecracker.
package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// The files of a download folder. Setup needs no network when it is given one.
const (
	KernelFile      = "kernel.deb"
	ShellFile       = "busybox.deb"
	BaseFile        = "base.tar"
	InterpreterFile = "code-interpreter.tar"
	DockerFile      = "docker.tar"
	GatewayFile     = "mcp-gateway.tar"
	DesktopFile     = "desktop.tar"
	FirecrackerFile = "firecracker.tgz"
)

// fetchOnce makes path with fetch unless it exists. fetch writes into a scratch folder and
// returns the finished file, so that an interrupted download is never taken for a whole one.
func fetchOnce(path string, fetch func(scratch string) (string, error)) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(path), "partial-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	file, err := fetch(scratch)
	if err != nil {
		return fmt.Errorf("fetch %s: %w", filepath.Base(path), err)
	}
	return os.Rename(file, path)
}
