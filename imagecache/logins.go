package imagecache

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"

	"agentenv/imagecache/bounded"
	"agentenv/imagecache/registry"
)

const loginsDir = "logins"

// logins is the folder with the login that each image was pulled with. Reads of the image need it for as long as they fetch spans.
type logins struct{ dir string }

func newLogins(cacheDir string) logins { return logins{filepath.Join(cacheDir, loginsDir)} }

func (l logins) path(id string) string { return filepath.Join(l.dir, id) }

// repositoryOf returns where an image's spans are fetched, with its login if it has one.
func (l logins) repositoryOf(image Image) (registry.Repository, error) {
	origin, err := name.NewDigest(image.Origin)
	if err != nil {
		return registry.Repository{}, fmt.Errorf("the index of image %s is damaged: %w", image.ID, err)
	}
	repo := registry.Repository{Repository: origin.Context(), Tenant: image.Tenant}
	if err := readDocument(l.path(image.ID), &repo.Login); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return repo, err
	}
	return repo, nil
}

// removeUnused deletes the logins of the images that have been evicted from cached.
func (l logins) removeUnused(cached *bounded.Folder) error {
	entries, err := os.ReadDir(l.dir)
	for _, entry := range entries {
		id := entry.Name()
		temporary := id[0] == '.'
		if !temporary && !cached.Has(imageStem(id)+indexSuffix) {
			err = errors.Join(err, os.Remove(l.path(id)))
		}
	}
	return err
}
