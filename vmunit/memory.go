package vmunit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
)

const (
	pageSize = 4096
	// pagemapStep is how much memory one read of the page map covers.
	pagemapStep = 32 << 20

	// Bits of an entry of /proc/PID/pagemap.
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

// ErrNotMapped means that a VMM does not map the memory file, as Firecracker does not after a boot.
var ErrNotMapped = errors.New("the VMM has no mapping of the memory file")

// Memory is a guest's RAM in its VMM's address space. Its offsets are those of the memory file.
type Memory struct {
	pid      int
	mappings []mapping // in the order of the file
	pagemap  *os.File
}

// OpenMemory finds where a process maps the file that it sees at a path.
func OpenMemory(pid int, path string) (*Memory, error) {
	proc := fmt.Sprintf("/proc/%d/", pid)
	maps, err := os.ReadFile(proc + "maps")
	if err != nil {
		return nil, err
	}
	m := &Memory{pid: pid}
	for line := range strings.Lines(string(maps)) {
		if !strings.HasSuffix(line, " "+path+"\n") {
			continue
		}
		var start, end, offset int64
		var permissions string
		if _, err := fmt.Sscanf(line, "%x-%x %s %x", &start, &end, &permissions, &offset); err != nil {
			return nil, fmt.Errorf("read the mapping %q: %w", line, err)
		}
		m.mappings = append(m.mappings, mapping{byterange.Range{Offset: offset, Size: end - start}, uintptr(start)})
	}
	if m.mappings == nil {
		return nil, ErrNotMapped
	}
	slices.SortFunc(m.mappings, func(a, b mapping) int { return int(a.Offset - b.Offset) })
	m.pagemap, err = os.Open(proc + "pagemap")
	return m, err
}

// Close leaves the guest as it is.
func (m *Memory) Close() { _ = m.pagemap.Close() }

// All returns the whole of the RAM.
func (m *Memory) All() (all byterange.Set) {
	for _, mapped := range m.mappings {
		all = all.Append(mapped.Range)
	}
	return all
}

// places returns where a set is in the address space, in pieces of at most step bytes.
func (m *Memory) places(set byterange.Set, step int64) (places []mapping) {
	for _, mapped := range m.mappings {
		for _, r := range (byterange.Set{mapped.Range}).Intersect(set) {
			for at := r.Offset; at < r.End(); at += step {
				places = append(places, mapping{byterange.Range{Offset: at, Size: min(step, r.End()-at)}, mapped.address + uintptr(at-mapped.Offset)})
			}
		}
	}
	return places
}

// ReadAt implements io.ReaderAt.
func (m *Memory) ReadAt(p []byte, off int64) (int, error) {
	var remote []unix.RemoteIovec
	for _, place := range m.places(byterange.Set{{Offset: off, Size: int64(len(p))}}, int64(len(p))) {
		remote = append(remote, unix.RemoteIovec{Base: place.address, Len: int(place.Size)})
	}
	if remote == nil {
		return 0, io.EOF
	}
	n, err := unix.ProcessVMReadv(m.pid, []unix.Iovec{{Base: &p[0], Len: uint64(len(p))}}, remote, 0)
	if err == nil && n < len(p) {
		err = unix.EFAULT
	}
	return max(n, 0), os.NewSyscallError("process_vm_readv", err)
}

// Changed returns the pages of a set that have been written since the VMM started, and not dropped since.
// In a private mapping of a file those are the ones that have become anonymous, in RAM or in swap.
func (m *Memory) Changed(set byterange.Set) (byterange.Set, error) {
	return m.anonymous(set, pagePresent|pageSwapped)
}

func (m *Memory) anonymous(set byterange.Set, where uint64) (found byterange.Set, err error) {
	entries := make([]byte, min(set.Bytes(), pagemapStep)/pageSize*8)
	for _, place := range m.places(set, pagemapStep) {
		pages := place.Size / pageSize
		if _, err := m.pagemap.ReadAt(entries[:pages*8], int64(place.address/pageSize*8)); err != nil {
			return nil, err
		}
		for page := range pages {
			if entry := binary.NativeEndian.Uint64(entries[page*8:]); entry&where != 0 && entry&pageOfFile == 0 {
				found = found.Append(byterange.Range{Offset: place.Offset + page*pageSize, Size: pageSize})
			}
		}
	}
	return found, nil
}
