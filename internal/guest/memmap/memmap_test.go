package memmap

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"agentenv/internal/byterange"
)

const (
	freeType = 0xf0000000
	// entriesAt is the place of the memmap in every test's guest.
	entriesAt = 2 << 20
	onList    = kernelSpace | 0x1008
)

// guest has only a memmap, of two groups of pages.
type guest struct {
	Map
	entries []byte
	changed byterange.Set
}

func newGuest(first int64) *guest {
	const count = 2 << maxOrder
	g := &guest{Map: Map{Type: 48, Order: 40, Users: 52, Link: 8, FreeType: freeType, Parts: []Part{{first, count, entriesAt}}}, entries: make([]byte, count*entrySize)}
	for page := range count {
		g.set(page, 0, 0, 1, 0)
	}
	return g
}

func (g *guest) set(page int, kind uint32, order uint64, users uint32, link uint64) {
	le, entry := binary.LittleEndian, g.entries[page*entrySize:]
	le.PutUint32(entry[g.Type:], kind)
	le.PutUint64(entry[g.Order:], order)
	le.PutUint32(entry[g.Users:], users)
	le.PutUint64(entry[g.Link:], link)
}

func (g *guest) free(page int, order uint64) {
	for i := range 1 << order {
		g.set(page+i, 0, 0, 0, 0)
	}
	g.set(page, freeType, order, 0, onList)
}

func (g *guest) ReadAt(p []byte, off int64) (int, error) {
	clear(p)
	if at := off - entriesAt; at >= 0 && at < int64(len(g.entries)) {
		copy(p, g.entries[at:])
	}
	return len(p), nil
}

func (g *guest) Changed(s byterange.Set) (byterange.Set, error) { return s.Intersect(g.changed), nil }

func (g *guest) expect(t *testing.T, size int64, all bool, want ...byterange.Range) {
	t.Helper()
	if got, err := g.Free(g, size, all); err != nil || !slices.Equal(got, want) {
		t.Fatalf("Free = %v, %v; want %v", got, err, want)
	}
}

func pages(first, count int64) byterange.Range {
	return byterange.Range{Offset: first * pageSize, Size: count * pageSize}
}

func TestExactlyTheFreeBlocksAreFound(t *testing.T) {
	for seed := range uint64(50) {
		r, g := rand.New(rand.NewPCG(seed, 0)), newGuest(0)
		var want byterange.Set
		var split func(page int, order uint64)
		split = func(page int, order uint64) {
			switch choice := r.IntN(8); {
			case choice == 0:
				g.free(page, order)
				want = want.Append(pages(int64(page), 1<<order))
			case choice == 1: // a large page in use
				for i := 1; i < 1<<order; i++ {
					g.set(page+i, 0, 0, 0, onList|1)
				}
			case order > 0:
				split(page, order-1)
				split(page+1<<(order-1), order-1)
			}
		}
		split(0, maxOrder)
		split(1<<maxOrder, maxOrder)
		g.expect(t, 256<<20, true, want...)
	}
}

func TestAHalfWrittenEntryFreesNothing(t *testing.T) {
	for name, write := range map[string]func(*guest){
		"an old order that covers pages in use": func(g *guest) { g.set(8, freeType, 3, 0, onList) },
		"an old order that is not aligned":      func(g *guest) { g.free(4, 3) },
		"an old value that is no order":         func(g *guest) { g.set(0, freeType, 1<<40, 0, onList) },
		"not on a list yet":                     func(g *guest) { g.set(0, freeType, 0, 0, 0) },
		"part of a large page":                  func(g *guest) { g.free(0, 1); g.set(1, 0, 0, 0, onList|1) },
	} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(0)
			write(g)
			g.expect(t, 256<<20, true)
		})
	}
}

func TestOnlyChangedGroupsAreRead(t *testing.T) {
	g := newGuest(0)
	g.free(0, 2)
	g.free(1024, 4)
	g.changed = byterange.Set{{Offset: entriesAt + groupSize + 3*pageSize, Size: pageSize}}
	g.expect(t, 256<<20, false, pages(1024, 16))
}

func TestPagesAboveTheHoleFollowThoseBelowItInTheFile(t *testing.T) {
	const size = 5 << 30
	for _, low := range []int64{2 << 30, 3 << 30} {
		g := newGuest(highStart / pageSize)
		g.End = highStart + size - low
		g.free(8, 3)
		g.expect(t, size, true, pages(low/pageSize+8, 8))
		g.End += 1 << 20
		if _, err := g.Free(g, size, true); err == nil {
			t.Error("an unknown layout was accepted")
		}
	}
}

func FuzzMap(f *testing.F) {
	f.Add(int64(0), int64(0), int64(2048), int64(entriesAt), uint8(48))
	f.Add(int64(1<<62), int64(1<<51), int64(1<<58), int64(-groupSize), uint8(60))
	f.Fuzz(func(t *testing.T, end, first, count, address int64, field uint8) {
		const size = 16 << 20
		g := newGuest(0)
		g.free(0, maxOrder)
		g.End, g.Parts, g.Type = end, []Part{{first, count, address}}, field
		free, _ := g.Free(g, size, true)
		if outside := free.Subtract(byterange.Set{{Size: size}}); outside != nil {
			t.Errorf("%v is not in the guest's memory", outside)
		}
	})
}
