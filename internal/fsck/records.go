package fsck

import (
	"cmp"
	"errors"
	"fmt"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/cluster/archive"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/ownership"
	"agentenv/internal/engine"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/secrets"
	"agentenv/internal/templates"
	"agentenv/internal/volumes"
)

// user is something on record, with what it needs.
type user struct {
	name           string
	snapshot, slot string
	images         []string
	kernel         string
	// derived is set if its snapshot can be made again.
	derived bool
}

// Records is what a database says at one moment.
type Records struct {
	Damaged []DamagedRecord
	users   []user
	count   int

	secrets  map[string]secrets.Secret
	keyrings map[string]secrets.Keyring
	volumes  map[string]volumes.Volume
}

// DamagedRecord is a record that fails its checksum.
type DamagedRecord struct {
	Table, Key string
	// Derived is set if nothing is lost with it.
	Derived bool
	what    string
}

func (r DamagedRecord) Error() string {
	return fmt.Sprintf("the record %q of %s is damaged", r.Key, r.Table)
}

// Delete removes the record. The server then deletes whatever only that referred to.
func (r DamagedRecord) Delete(db *records.DB) error {
	return records.NewTable[any](db, r.Table).Delete(r.Key)
}

func read[T any](r *Records, table records.Table[T], kind string, derived bool, users func(key string, value T) []user) error {
	all, damaged, err := table.Salvage()
	for _, key := range damaged {
		r.Damaged = append(r.Damaged, DamagedRecord{table.Name(), key, derived, kind + " " + key})
	}
	r.count += len(all) + len(damaged)
	for key, value := range all {
		if users != nil {
			r.users = append(r.users, users(key, value)...)
		}
	}
	return err
}

// ReadRecords reads every table.
func ReadRecords(db *records.DB) (*Records, error) {
	if err := db.Check(); err != nil {
		return nil, err
	}
	r := &Records{secrets: map[string]secrets.Secret{}, keyrings: map[string]secrets.Keyring{}, volumes: map[string]volumes.Volume{}}
	return r, errors.Join(
		read(r, sandbox.Table(db), "sandbox", false, func(id string, s sandbox.Sandbox) []user {
			users := []user{{name: fmt.Sprintf("sandbox %s (%s)", id, s.State), snapshot: s.Snapshot, slot: s.Slot}}
			if s.Fallback.Snapshot != "" {
				users = append(users, user{name: "the rollback of sandbox " + id, snapshot: s.Fallback.Snapshot})
			}
			return users
		}),
		read(r, templates.Table(db), "template", false, func(id string, t templates.Template) (users []user) {
			for _, b := range t.Builds {
				name := fmt.Sprintf("template %s:%s", cmp.Or(t.Name, id), b.Label())
				users = append(users, user{name: name, snapshot: b.Snapshot, images: []string{b.Image}, derived: b.Image != ""})
			}
			return users
		}),
		read(r, templates.AutomaticTable(db), "automatic template", true, func(_ string, a templates.Automatic) []user {
			return []user{{name: "automatic template of " + a.Source, snapshot: a.Snapshot, derived: true}}
		}),
		read(r, build.StepTable(db), "cached build step", true, func(key string, s build.CachedStep) []user {
			return []user{{name: fmt.Sprintf("cached build step %.12s", key), snapshot: s.Snapshot, derived: true}}
		}),
		read(r, build.JobTable(db), "status of build", true, nil),
		read(r, engine.BlankTable(db), "blank", true, func(_ string, b engine.Blank) []user {
			return []user{{name: fmt.Sprintf("blank of %d CPUs and %d MiB", b.VCPUs, b.MemoryMiB), snapshot: b.Snapshot, derived: true}}
		}),
		read(r, engine.KernelTable(db), "guest kernel", false, func(_ string, k engine.Kernel) []user {
			return []user{{name: "the guest kernel", images: []string{k.Modules}, kernel: k.ID}}
		}),
		read(r, secrets.Table(db), "secret", false, func(key string, s secrets.Secret) []user { r.secrets[key] = s; return nil }),
		read(r, secrets.KeyringTable(db), "keyring of all secrets", false, func(key string, k secrets.Keyring) []user { r.keyrings[key] = k; return nil }),
		read(r, volumes.Table(db), "volume", false, func(id string, v volumes.Volume) []user { r.volumes[id] = v; return nil }),
		read(r, auth.KeyTable(db), "API key", false, nil),
		read(r, auth.TeamTable(db), "team", false, nil),
		read(r, archive.Table(db), "uploaded snapshot", false, nil),
		read(r, archive.IdentityTable(db), "owner of the bucket", false, nil),
		read(r, membership.Table(db), "membership of the cluster", false, nil),
		read(r, ownership.KillTable(db), "note of a kill", false, nil),
		read(r, httpapi.ReplayTable(db), "stored answer", true, nil),
	)
}
