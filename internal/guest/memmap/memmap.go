// Package memmap finds a guest's free pages from outside. Linux keeps an entry for each page of RAM, in an array that
// it calls the memmap. The agent says where that is, and the host reads it while the guest's CPUs are stopped.
//
// All of it is the guest's word. A guest that lies can only lose pages of its own.
package memmap

import (
	"encoding/binary"
	"errors"
	"io"

	"agentenv/internal/byterange"
)

const (
	pageSize  = 4096
	entrySize = 64
	// The kernel keeps free pages in aligned blocks, of which the largest has 1<<maxOrder pages.
	maxOrder  = 10
	groupSize = entrySize << maxOrder
	// highStart is where RAM goes on after the hole for devices. The memory file has no such hole.
	highStart = 4 << 30
	// kernelSpace is the lowest address of the kernel.
	kernelSpace = 0xff << 56
)

// Map says where a guest's memmap is, and how to read an entry.
type Map struct {
	// End is the physical address at which RAM ends.
	End   int64  `json:"end"`
	Parts []Part `json:"parts"`
	// These are the offsets in an entry of the kernel's fields page_type, private, _refcount and compound_head.
	Type  uint8 `json:"type"`
	Order uint8 `json:"order"`
	Users uint8 `json:"users"`
	Link  uint8 `json:"link"`
	// FreeType is the type of the first page of a free block.
	FreeType uint32 `json:"freeType"`
}

// Part has the entries of Count pages, from the page numbered First on, at a physical address.
type Part struct {
	First   int64 `json:"first"`
	Count   int64 `json:"count"`
	Address int64 `json:"address"`
}

// RAM is a guest's memory, addressed as in the memory file.
type RAM interface {
	io.ReaderAt
	// Changed returns the pages of a set that the guest may have written since it was restored.
	Changed(byterange.Set) (byterange.Set, error)
}

var errMalformed = errors.New("the guest's description of its memory is not valid")

// layout turns physical addresses into offsets in the memory file.
type layout struct{ low, size int64 }

// offset returns a negative number unless all of the range is RAM.
func (l layout) offset(address, size int64) int64 {
	switch {
	case address >= 0 && address <= l.low-size:
		return address
	case address >= highStart && address-highStart <= l.size-l.low-size:
		return address - highStart + l.low
	}
	return -1
}

func (m *Map) check(size int64) (layout, error) {
	l := layout{size, size}
	if m.End > highStart {
		// These are the holes that QEMU and Firecracker leave. Another result means that RAM has a second hole.
		if l.low -= m.End - highStart; l.low != 2<<30 && l.low != 3<<30 {
			return l, errMalformed
		}
	}
	if max(m.Type, m.Order, m.Users, m.Link) > entrySize-8 {
		return l, errMalformed
	}
	const pagesPerGroup = 1 << maxOrder
	// The kernel has entries for whole sections, so there are a few more than pages.
	left := 2 * size / pageSize
	for _, p := range m.Parts {
		if p.Count <= 0 || p.Count > left || p.First < 0 || p.First > 1<<40 || (p.First|p.Count)%pagesPerGroup != 0 ||
			p.Address%groupSize != 0 || l.offset(p.Address, p.Count*entrySize) < 0 {
			return l, errMalformed
		}
		left -= p.Count
	}
	return l, nil
}

// Free returns free pages of a guest with size bytes of RAM. Unless all is set, it looks only where entries have changed
// since the restore, which covers every page that has been freed since. For a guest that runs, the result is only an estimate.
func (m *Map) Free(ram RAM, size int64, all bool) (byterange.Set, error) {
	l, err := m.check(size)
	if err != nil {
		return nil, err
	}
	var free []byterange.Range
	group := make([]byte, groupSize)
	for _, p := range m.Parts {
		start := l.offset(p.Address, p.Count*entrySize)
		entries := byterange.Set{{Offset: start, Size: p.Count * entrySize}}
		if !all {
			if entries, err = ram.Changed(entries); err != nil {
				return nil, err
			}
		}
		for _, r := range entries.Outer(groupSize) {
			for at := r.Offset; at < r.End(); at += groupSize {
				if _, err := ram.ReadAt(group, at); err != nil {
					return nil, err
				}
				free = m.appendFree(free, l, group, p.First+(at-start)/entrySize)
			}
		}
	}
	return byterange.Of(size, free), nil
}

// appendFree adds the free blocks among a group of entries, of which the first is that of the page numbered first.
func (m *Map) appendFree(free []byterange.Range, l layout, group []byte, first int64) []byterange.Range {
	for page := 0; page < 1<<maxOrder; {
		count := m.freeBlock(group[page*entrySize:], page)
		size := int64(count) * pageSize
		if offset := l.offset((first+int64(page))*pageSize, size); count > 0 && offset >= 0 {
			free = append(free, byterange.Range{Offset: offset, Size: size})
		}
		page += max(count, 1)
	}
	return free
}

// freeBlock returns the pages in the free block that begins at a page of a group, or 0 if none does.
// A CPU may have been stopped halfway through writing the first entry, so all the block's entries must agree with it.
func (m *Map) freeBlock(entries []byte, page int) int {
	le := binary.LittleEndian
	if le.Uint32(entries[m.Type:]) != m.FreeType {
		return 0
	}
	order := le.Uint64(entries[m.Order:])
	if order > maxOrder || page%(1<<order) != 0 || le.Uint64(entries[m.Link:]) < kernelSpace {
		return 0
	}
	for at := 0; at < entrySize<<order; at += entrySize {
		// The later pages of a large page have no users either. An odd link marks them.
		if entry := entries[at:]; le.Uint32(entry[m.Users:]) != 0 || entry[m.Link]&1 != 0 {
			return 0
		}
	}
	return 1 << order
}
