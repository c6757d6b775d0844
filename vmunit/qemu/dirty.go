package qemu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"agentenv/vmunit"
)

const (
	pageSize = 4096
	maxRun   = 256 // pages in one write

	// Bits of a /proc/PID/pagemap entry.
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

// mapping is part of guest RAM in QEMU's address space.
type mapping struct{ start, end, offset int64 }

func guestMappings(maps string) ([]mapping, error) {
	var found []mapping
	for line := range strings.Lines(maps) {
		if fields := strings.Fields(line); len(fields) >= 6 && fields[5] == vmunit.MemoryPath {
			var m mapping
			var perms string
			if _, err := fmt.Sscanf(line, "%x-%x %s %x", &m.start, &m.end, &perms, &m.offset); err != nil {
				return nil, fmt.Errorf("read the mapping %q: %w", line, err)
			}
			found = append(found, m)
		}
	}
	if found == nil {
		return nil, errors.New("QEMU has no mapping of the memory file")
	}
	return found, nil
}

// copyDirtyPages writes each page that the guest has changed since QEMU started. In a private
// mapping of a file those are the ones that have become anonymous, in memory or in swap.
func copyDirtyPages(ctx context.Context, pid int, out io.WriterAt) error {
	proc := fmt.Sprintf("/proc/%d/", pid)
	maps, err := os.ReadFile(proc + "maps")
	if err != nil {
		return err
	}
	mappings, err := guestMappings(string(maps))
	if err != nil {
		return err
	}
	pagemap, err := os.Open(proc + "pagemap")
	if err != nil {
		return err
	}
	defer pagemap.Close()
	memory, err := os.Open(proc + "mem")
	if err != nil {
		return err
	}
	defer memory.Close()

	buf := make([]byte, maxRun*pageSize)
	for _, m := range mappings {
		pages := (m.end - m.start) / pageSize
		entries := make([]byte, pages*8)
		if _, err := pagemap.ReadAt(entries, m.start/pageSize*8); err != nil {
			return err
		}
		dirty := func(page int64) bool {
			entry := binary.NativeEndian.Uint64(entries[page*8:])
			return entry&(pagePresent|pageSwapped) != 0 && entry&pageOfFile == 0
		}
		for page := int64(0); page < pages && ctx.Err() == nil; page++ {
			if !dirty(page) {
				continue
			}
			first := page
			for page+1 < pages && page+1-first < maxRun && dirty(page+1) {
				page++
			}
			run := buf[:(page+1-first)*pageSize]
			if _, err := memory.ReadAt(run, m.start+first*pageSize); err != nil {
				return err
			}
			if _, err := out.WriteAt(run, m.offset+first*pageSize); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}
