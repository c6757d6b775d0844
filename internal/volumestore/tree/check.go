package tree

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"agentenv/internal/durable"
	"agentenv/internal/pace"
)

// ErrBusy means that a volume changed too often to be checked.
var ErrBusy = errors.New("the volume is being changed all the time; check it again when it is quiet")

const checkAttempts = 100

// Check reports the first damage that it finds in the volume in dir. It changes nothing, and the volume may be open in another process.
func Check(ctx context.Context, dir string) error {
	// The service has a lock on the database, so a copy is read.
	copied, err := os.CreateTemp("", "agentenv-volume-")
	if err != nil {
		return err
	}
	defer durable.Discard(copied)
	live, err := os.Open(filepath.Join(dir, databaseName))
	if err != nil {
		return hostError(err)
	}
	defer live.Close()
	for range checkAttempts {
		state := lastCommits(live)
		if _, err := io.Copy(io.NewOffsetWriter(copied, 0), io.NewSectionReader(live, 0, 1<<62)); err != nil {
			return err
		}
		if bytes.Equal(state, lastCommits(live)) {
			// Content can go away after the copy, but only after a commit.
			if err := checkCopy(ctx, copied.Name(), filepath.Join(dir, filesName)); err == nil || bytes.Equal(state, lastCommits(live)) {
				return err
			}
		}
		if !pace.Sleep(ctx, 20*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
	return ErrBusy
}

// lastCommits returns bbolt's first two pages, one of which every commit rewrites. While they stay, so do the pages that they lead to.
func lastCommits(database *os.File) []byte {
	pages := make([]byte, 2*os.Getpagesize())
	n, _ := database.ReadAt(pages, 0) // a file that cannot be read fails to be copied too
	return pages[:n]
}

func checkCopy(ctx context.Context, database, files string) error {
	v, err := open(database, files, true)
	if err != nil {
		return err
	}
	defer v.Discard()
	_, err = view(v, func(t *txn) (struct{}, error) { return struct{}{}, t.check(ctx) })
	return err
}

func damage(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

func (t *txn) check(ctx context.Context) error {
	links, names, err := t.countLinks(ctx)
	if err != nil {
		return err
	}
	used := names * Block
	err = t.Bucket(inodesTable).ForEach(func(k, _ []byte) error {
		i, err := t.get(binary.BigEndian.Uint64(k))
		if err != nil {
			return err
		}
		used += i.Cost()
		if i.Links != links[i.Number] || i.Number >= t.v.header.Next {
			return damage("inode %d counts %d links and has %d", i.Number, i.Links, links[i.Number])
		}
		if i.Is(syscall.S_IFREG) && i.Size > 0 {
			if info, err := t.v.files.Stat(i.file()); err != nil {
				return hostError(err)
			} else if info.Size() < i.Size {
				return errShort(i)
			}
		}
		return ctx.Err()
	})
	if err != nil {
		return err
	}
	if h := t.v.header; h.Used != used || h.Names != names || int64(t.Bucket(namesTable).Stats().KeyN) != names {
		return damage("it counts %d bytes and %d names, and has %d and %d", h.Used, h.Names, used, names)
	}
	_, _, err = t.findReceipt(Digest{1})
	return err
}

// countLinks walks the tree from its root, and returns how many links each inode should count.
func (t *txn) countLinks(ctx context.Context) (links map[uint64]uint32, names int64, err error) {
	links = map[uint64]uint32{Root: 2}
	for folders := []uint64{Root}; len(folders) > 0 && ctx.Err() == nil; folders = folders[1:] {
		dir := folders[0]
		entries, err := t.list(dir, 0, MaxNames)
		if errors.Is(err, syscall.ESTALE) {
			return nil, 0, damage("folder %d has a name without an inode", dir)
		} else if err != nil {
			return nil, 0, err
		}
		for _, e := range entries {
			if p, err := t.find(dir, e.Name); err != nil || p != (place{e.Number, e.Cookie}) {
				return nil, 0, damage("folder %d lists %q, which cannot be looked up", dir, e.Name)
			}
			names++
			links[e.Number]++
			if !e.Is(syscall.S_IFDIR) {
				continue
			}
			if e.Parent != dir || links[e.Number] != 1 {
				return nil, 0, damage("folder %d is not where its record says", e.Number)
			}
			links[e.Number]++
			links[dir]++
			folders = append(folders, e.Number)
		}
	}
	return links, names, ctx.Err()
}
