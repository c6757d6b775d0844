package setup

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/vmunit/firecracker"
)

// standInRelease serves an archive laid out as Firecracker's are.
func standInRelease(t *testing.T) Release {
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	members := tar.NewWriter(zipped)
	for _, name := range []string{"jailer-v9-x86_64", "firecracker-v9-x86_64.debug", "firecracker-v9-x86_64"} {
		_ = members.WriteHeader(&tar.Header{Name: "release-v9-x86_64/" + name, Size: int64(len(name))})
		_, _ = members.Write([]byte(name))
	}
	if err := errors.Join(members.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive.Bytes()) }))
	t.Cleanup(server.Close)
	return Release{Version: "v9", URL: server.URL, SHA256: fmt.Sprintf("%x", sha256.Sum256(archive.Bytes()))}
}

func TestFetchAndInstall(t *testing.T) {
	release, files, data := standInRelease(t), t.TempDir(), firecracker.VersionDir(t.TempDir())
	if err := errors.Join(release.Fetch(t.Context(), Proxy{}, files), release.Install(files, data)); err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile(release.Binary(data)); string(got) != "firecracker-v9-x86_64" {
		t.Errorf("installed %q, %v", got, err)
	}
}

func TestAnArchiveWithAnotherHashIsRefused(t *testing.T) {
	release, files, data := standInRelease(t), t.TempDir(), firecracker.VersionDir(t.TempDir())
	pinned := release
	pinned.SHA256 = Firecracker.SHA256
	err := pinned.Fetch(t.Context(), Proxy{}, files)
	if left, _ := filepath.Glob(files + "/*"); err == nil || !strings.Contains(err.Error(), "SHA-256") || len(left) > 0 {
		t.Errorf("Fetch = %v, leaving %v", err, left)
	}
	// Local files are checked too.
	if err := errors.Join(release.Fetch(t.Context(), Proxy{}, files), pinned.Install(files, data)); err == nil || !strings.Contains(err.Error(), "SHA-256") {
		t.Errorf("Install = %v", err)
	}
}
