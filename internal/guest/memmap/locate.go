package memmap

import (
	"bytes"
	"cmp"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
)

const (
	// The kernel maps the memmap with pages of this size, each of which has the entries of one section of RAM.
	largePage       = 2 << 20
	pagesPerSection = largePage / entrySize

	// Parts of an entry in a page table.
	present     = 1
	large       = 1 << 7
	addressMask = 1<<52 - pageSize
)

// core is /proc/kcore. It keeps its first error, after which its results mean nothing.
type core struct {
	file     io.ReaderAt
	segments []elf.Prog64
	// notes has the lines in which the kernel describes itself for crash dumps.
	notes string
	err   error
}

func (c *core) read(offset uint64, into any) {
	c.err = cmp.Or(c.err, binary.Read(io.NewSectionReader(c.file, int64(offset), math.MaxInt32), binary.LittleEndian, into))
}

// fact returns a number of the notes.
func (c *core) fact(name string, base int) uint64 {
	_, rest, _ := strings.Cut(c.notes, "\n"+name+"=")
	text, _, _ := strings.Cut(rest, "\n")
	digits, negative := strings.CutPrefix(text, "-")
	n, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		c.err = cmp.Or(c.err, fmt.Errorf("the kernel does not tell its %s", name))
	}
	if negative {
		return -n
	}
	return n
}

// word reads at a virtual or a physical address.
func (c *core) word(address uint64, physical bool) (word uint64) {
	for _, s := range c.segments {
		start := s.Vaddr
		if physical {
			start = s.Paddr
		}
		if elf.ProgType(s.Type) == elf.PT_LOAD && address >= start && address-start < s.Memsz {
			c.read(s.Off+address-start, &word)
			return word
		}
	}
	c.err = cmp.Or(c.err, fmt.Errorf("nothing is at the address %#x", address))
	return 0
}

// largePageAt walks the kernel's page tables. It returns 0 unless a large page is mapped at the address.
func (c *core) largePageAt(address uint64) uint64 {
	shift := 39 + 9*c.fact("NUMBER(pgtable_l5_enabled)", 10)
	entry := c.word(c.fact("SYMBOL(init_top_pgt)", 16)+address>>shift&511*8, false)
	for ; 1<<shift > largePage; shift -= 9 {
		if entry&(present|large) != present {
			return 0
		}
		entry = c.word(entry&addressMask+address>>(shift-9)&511*8, true)
	}
	if entry&(present|large) != present|large {
		return 0
	}
	return entry & addressMask &^ (largePage - 1)
}

// Locate describes the memmap of the kernel whose /proc/kcore it is given.
func Locate(kcore io.ReaderAt) (*Map, error) {
	c, m := &core{file: kcore}, new(Map)
	var header elf.Header64
	c.read(0, &header)
	c.segments = make([]elf.Prog64, header.Phnum)
	c.read(header.Phoff, c.segments)
	for _, s := range c.segments {
		switch {
		case elf.ProgType(s.Type) == elf.PT_NOTE:
			notes := make([]byte, s.Filesz)
			c.read(s.Off, notes)
			_, notes, _ = bytes.Cut(notes, []byte("VMCOREINFO"))
			c.notes = string(notes)
		case s.Paddr != math.MaxUint64: // which marks what is not RAM
			m.End = max(m.End, int64(s.Paddr+s.Memsz))
		}
	}
	m.Type, m.Order = uint8(c.fact("OFFSET(page._mapcount)", 10)), uint8(c.fact("OFFSET(page.private)", 10))
	m.Users, m.Link = uint8(c.fact("OFFSET(page._refcount)", 10)), uint8(c.fact("OFFSET(page.compound_head)", 10))
	m.FreeType = uint32(c.fact("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)", 10))
	if c.fact("SIZE(page)", 10) != entrySize {
		return nil, cmp.Or(c.err, errors.New("the kernel's entries for pages have an unusual size"))
	}
	start := c.fact("SYMBOL(vmemmap)", 16)
	for first := int64(0); first*pageSize < m.End && c.err == nil; first += pagesPerSection {
		m.addSection(first, int64(c.largePageAt(start+uint64(first)*entrySize)))
	}
	if c.err != nil {
		return nil, c.err
	}
	return m, nil
}

func (m *Map) addSection(first, address int64) {
	if address == 0 { // the section is a hole
		return
	}
	if len(m.Parts) > 0 {
		if p := &m.Parts[len(m.Parts)-1]; p.First+p.Count == first && p.Address+p.Count*entrySize == address {
			p.Count += pagesPerSection
			return
		}
	}
	m.Parts = append(m.Parts, Part{first, pagesPerSection, address})
}
