package byterange

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

const size = 64

// setOf is the model: a set is one bit for each byte.
func setOf(bits uint64) (s Set) {
	for at := range int64(size) {
		if bits>>at&1 == 1 {
			s = s.Append(Range{at, 1})
		}
	}
	return s
}

func someRanges(r *rand.Rand) (list []Range, bits uint64) {
	for range r.IntN(8) {
		part := Range{r.Int64N(size + 8), r.Int64N(16) - 2}
		list = append(list, part)
		for at := part.Offset; at < min(part.End(), size); at++ {
			bits |= 1 << at
		}
	}
	return list, bits
}

func TestSetsAgreeWithBits(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	for range 2000 {
		listA, a := someRanges(r)
		listB, b := someRanges(r)
		var inner, outer uint64
		for unit := uint64(0xf); unit != 0; unit <<= 4 {
			if a&unit == unit {
				inner |= unit
			}
			if a&unit != 0 {
				outer |= unit
			}
		}
		setA, setB := Of(size, listA), Of(size, listB)
		for name, c := range map[string]struct {
			got  Set
			want uint64
		}{
			"Of": {setA, a}, "Intersect": {setA.Intersect(setB), a & b}, "Subtract": {setA.Subtract(setB), a &^ b},
			"Inner": {setA.Inner(4), inner}, "Outer": {setA.Outer(4), outer},
		} {
			if !slices.Equal(c.got, setOf(c.want)) {
				t.Fatalf("%s of %v and %v is %v, want %v", name, listA, listB, c.got, setOf(c.want))
			}
		}
	}
}

func TestWildRangesStayWithinTheSize(t *testing.T) {
	got := Of(size, []Range{{-1, 5}, {60, math.MaxInt64}, {math.MaxInt64, 1}, {3, math.MinInt64}})
	if !slices.Equal(got, Set{{60, 4}}) {
		t.Errorf("got %v", got)
	}
}

func TestLargestKeepsTheOrder(t *testing.T) {
	if got := (Set{{0, 2}, {4, 1}, {8, 3}}).Largest(2); !slices.Equal(got, Set{{0, 2}, {8, 3}}) {
		t.Errorf("got %v", got)
	}
}
