package setup

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"agentenv/vmunit/firecracker"
)

// maxArchive is many times the size of a release.
const maxArchive = 256 << 20

// Release is one release of Firecracker for x86-64.
type Release struct{ Version, URL, SHA256 string }

// Firecracker is the release that setup installs.
var Firecracker = Release{
	Version: "v1.18.0",
	URL:     "https://github.com/firecracker-microvm/firecracker/releases/download/v1.18.0/firecracker-v1.18.0-x86_64.tgz",
	SHA256:  "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd",
}

// Binary is where Install puts the release.
func (r Release) Binary(versions firecracker.VersionDir) string {
	return versions.Binary(r.Version[1:])
}

func (r Release) verify(archive []byte) error {
	if sum := sha256.Sum256(archive); hex.EncodeToString(sum[:]) != r.SHA256 {
		return fmt.Errorf("it is not Firecracker %s: its SHA-256 is %x instead of %s", r.Version, sum, r.SHA256)
	}
	return nil
}

// Fetch downloads the release's archive into dir, unless it is there.
func (r Release) Fetch(ctx context.Context, proxy Proxy, dir string) error {
	return fetchOnce(filepath.Join(dir, FirecrackerFile), func(scratch string) (string, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.URL, nil)
		if err != nil {
			return "", err
		}
		resp, err := proxy.client().Do(req)
		if err != nil {
			return "", err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return "", fmt.Errorf("%s answered %s", r.URL, resp.Status)
		}
		archive, err := io.ReadAll(io.LimitReader(resp.Body, maxArchive))
		if err == nil {
			err = r.verify(archive)
		}
		if err != nil {
			return "", err
		}
		path := filepath.Join(scratch, FirecrackerFile)
		return path, os.WriteFile(path, archive, 0o644)
	})
}

// Install checks the archive in dir and unpacks its Firecracker into the folder of versions.
func (r Release) Install(dir string, versions firecracker.VersionDir) error {
	path := filepath.Join(dir, FirecrackerFile)
	archive, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := r.verify(archive); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	unpacked, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return err
	}
	want := fmt.Sprintf("release-%[1]s-x86_64/firecracker-%[1]s-x86_64", r.Version)
	members := tar.NewReader(unpacked)
	for {
		header, err := members.Next()
		if err != nil {
			return fmt.Errorf("find %s in %s: %w", want, path, err)
		}
		if filepath.Clean(header.Name) == want {
			binary, err := io.ReadAll(members)
			if err != nil {
				return err
			}
			return versions.Put(r.Version[1:], binary)
		}
	}
}
