// Package archive backs the host's snapshots, with their images, by a bucket: it uploads them, brings in those of
// other hosts, frees the disk of what is safe there, and deletes from the bucket what nobody needs.
package archive

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/imagecache"
	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
	"agentenv/internal/collector"
	"agentenv/internal/keyed"
	"agentenv/internal/pace"
	"agentenv/internal/records"
	"agentenv/snapshots"
)

const (
	tidyInterval  = 5 * time.Second
	sweepInterval = time.Hour
	// maxUploading bounds the snapshots that are uploaded in the background at once.
	maxUploading = 8
)

// Store is the part of the store's client that an Archive uses.
type Store interface {
	Describe(ctx context.Context, snapshot string) (snapshots.Platform, error)
	Export(ctx context.Context, snapshot string) (snapshots.Exported, error)
	Adopt(context.Context, snapshots.Shared) error
	Evict(ctx context.Context, files map[string]bucket.File) error
}

// Images is the part of the image service's client that an Archive uses.
type Images interface {
	Export(ctx context.Context, image string) (paths []string, err error)
	Adopt(ctx context.Context, s imagecache.Shared, lease string) (imagecache.Image, error)
	Evict(ctx context.Context, files map[string]bucket.File) error
}

// Config is what an Archive works with.
type Config struct {
	Bucket  *bucket.Bucket
	Store   Store
	Images  Images
	Holds   *collector.Holds
	DataDir string
	// Ledger is nil on a host that has the bucket to itself.
	Ledger Ledger
	// Files leave the disk while they take more than MaxLocal, unless that is zero, or it has less than MinFree or a tenth free.
	MaxLocal, MinFree int64
}

// Stored is the host's record of a snapshot that it holds in the ledger.
type Stored struct {
	cluster.Upload
	Parts []Part    `json:"parts"`
	At    time.Time `json:"at"`
}

// Part is a file of a snapshot, by its path in the data folder.
type Part struct {
	Path string `json:"path"`
	bucket.File
}

// part is a Part that some of the stored snapshots have.
type part struct {
	Part
	refs   int
	usedAt time.Time
	// onDisk is set for one that a stub could replace.
	onDisk bool
}

// Archive is one host's use of the bucket.
type Archive struct {
	Config
	table    records.Table[Stored]
	identity records.Table[string]
	files    singleflight.Group
	// locks has a lock for each snapshot, held to upload it, adopt it or let it go.
	locks keyed.Locks
	// tidying keeps a stub from being made while the archive checks that no stub needs a snapshot.
	tidying sync.Mutex
	bound   bound

	mu     sync.Mutex
	held   map[string][]*part
	parts  map[Part]*part
	byPath map[string]*part
}

// Table is where the snapshots that the bucket has are recorded.
func Table(db *records.DB) records.Table[Stored] { return records.NewTable[Stored](db, "archived") }

// Open loads the records. It makes no call to the bucket, which may be down.
func Open(db *records.DB, config Config) (*Archive, error) {
	a := &Archive{Config: config, table: Table(db), identity: IdentityTable(db), held: map[string][]*part{}, parts: map[Part]*part{}, byPath: map[string]*part{}}
	all, err := a.table.All()
	if a.Ledger == nil {
		a.Ledger, a.bound.alone = newHostLedger(all), true
	}
	for id, stored := range all {
		a.remember(id, stored)
	}
	return a, err
}

// CheckNotNeeded is for a host whose settings name no bucket. It forgets the one that it had, unless it depends on that.
func CheckNotNeeded(db *records.DB, dataDir string) error {
	all, err := Table(db).All()
	var names []string
	for id, stored := range all {
		names = append(names, id)
		for _, p := range stored.Parts {
			if isStub(dataDir, p.Path) {
				return fmt.Errorf("a part of snapshot %s is only in a bucket, so the settings need their [s3] section back", id)
			}
		}
	}
	if names == nil {
		return err
	}
	return Table(db).Delete(names...)
}

// openPart follows no link out of the folder of the service that owns the file, since that service is less trusted than this one.
func openPart(dataDir, path string) (*os.File, error) {
	folder, name := splitPath(path)
	return os.OpenInRoot(dataDir+"/"+folder, name)
}

func isStub(dataDir, path string) bool {
	f, err := openPart(dataDir, path)
	if err != nil {
		return !errors.Is(err, os.ErrNotExist) // if it cannot be read, assume that it needs the bucket
	}
	defer f.Close()
	_, stub := bucket.ReadStub(f)
	return stub
}

func (a *Archive) remember(id string, stored Stored) {
	a.mu.Lock()
	defer a.mu.Unlock()
	parts := make([]*part, len(stored.Parts))
	for i, key := range stored.Parts {
		if a.parts[key] == nil {
			a.parts[key] = &part{Part: key}
		}
		p := a.parts[key]
		p.refs++
		p.onDisk = canBeStub(p.Path)
		if stored.At.After(p.usedAt) {
			p.usedAt = stored.At
		}
		parts[i], a.byPath[p.Path] = p, p
	}
	a.held[id] = parts
}

func (a *Archive) holds(id string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, held := a.held[id]
	return held
}

// Has reports whether a snapshot is whole in the bucket.
func (a *Archive) Has(snapshot string) bool { return a.Ledger.Has(snapshot) }

// Run keeps the bucket and the disk in order until ctx ends. wanted visits the snapshots that belong in the bucket,
// and more receives when there may be a new one.
func (a *Archive) Run(ctx context.Context, wanted func(visit func(snapshot string)), more <-chan struct{}) {
	var wg sync.WaitGroup
	wg.Go(func() { newUploader(a).run(ctx, wanted, more) })
	wg.Go(func() { repeat(ctx, tidyInterval, "tidy the files that the bucket has", a.Tidy) })
	repeat(ctx, sweepInterval, "sweep the bucket", func(ctx context.Context) error {
		if !a.Ledger.Leads() {
			return nil
		}
		return a.Sweep(ctx, sweepInterval)
	})
	wg.Wait()
}

// repeat logs only the first of a row of failures.
func repeat(ctx context.Context, interval time.Duration, what string, do func(context.Context) error) {
	for failing := false; ; {
		if !pace.Sleep(ctx, interval) {
			return
		}
		err := do(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("cannot "+what, "error", err)
		}
		failing = err != nil
	}
}
