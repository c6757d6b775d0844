package fsck

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/uuid"

	"agentenv/internal/daemon"
	"agentenv/internal/secrets"
	"agentenv/internal/volumes"
	"agentenv/internal/volumestore"
)

func (f *Folder) checkSecrets(records *Records, report Report, found findings) {
	vault := secrets.ReadOnlyVault(records.keyrings, f.MasterKeys)
	for key, s := range records.secrets {
		report.Checked["secrets"]++
		if _, err := vault.Unseal(s.ID, s.Sealed); err != nil {
			found.add(fmt.Errorf("a secret cannot be opened: %w", err), "secret "+key, false)
		}
	}
}

// checkVolumes also reports files without a record, which the server never deletes. A node of a cluster has its records in etcd, so there it checks the files alone.
func (f *Folder) checkVolumes(ctx context.Context, records *Records, report Report, found findings) {
	dir, names := filepath.Join(f.dir, daemon.VolumesDir), map[string]string{}
	entries, _ := os.ReadDir(dir) // if it cannot be read, each volume on record says so
	for _, entry := range entries {
		id := entry.Name()
		if _, known := records.volumes[id]; known || uuid.Validate(id) != nil {
			continue
		}
		names[id] = "volume " + id
		if !f.MasterKeys.InCluster {
			found.add(fmt.Errorf("%s has files and no record; restore the records from a backup, or delete it", filepath.Join(dir, id)), names[id], false)
		}
	}
	for id, v := range records.volumes {
		if v.State == volumes.Ready {
			names[id] = "volume " + v.Team + "/" + v.Name
		}
	}
	for id, name := range names {
		err := volumestore.Check(ctx, dir, id)
		if errors.Is(err, volumestore.ErrBusy) {
			report.Checked["volumes too busy to check"]++
			continue
		}
		if report.Checked["volumes"]++; err != nil {
			found.add(err, name, false)
		}
	}
}
