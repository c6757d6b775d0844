// Package byterange has sets of bytes of a file or a device, as lists of ranges.
package byterange

import (
	"cmp"
	"slices"
)

// Range is a part of a file or a device.
type Range struct{ Offset, Size int64 }

// End is the first byte after the range.
func (r Range) End() int64 { return r.Offset + r.Size }

// Set is a list of ranges in ascending order, of which no two overlap or touch.
type Set []Range

// Of returns the bytes from 0 to size that are in any of the ranges. These may be in any order, and have any values.
func Of(size int64, ranges []Range) (s Set) {
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b Range) int { return cmp.Compare(a.Offset, b.Offset) }) {
		if r.Offset >= 0 && r.Offset < size {
			s = s.Append(Range{r.Offset, min(r.Size, size-r.Offset)})
		}
	}
	return s
}

// Append adds a range that does not begin before the last one.
func (s Set) Append(r Range) Set {
	if r.Size <= 0 {
		return s
	}
	if last := len(s) - 1; last >= 0 && r.Offset <= s[last].End() {
		s[last].Size = max(s[last].Size, r.End()-s[last].Offset)
		return s
	}
	return append(s, r)
}

// Bytes returns how many the set has.
func (s Set) Bytes() (total int64) {
	for _, r := range s {
		total += r.Size
	}
	return total
}

// from returns the ranges that end after an offset.
func (s Set) from(offset int64) Set {
	first, _ := slices.BinarySearchFunc(s, offset+1, func(r Range, end int64) int { return cmp.Compare(r.End(), end) })
	return s[first:]
}

// Intersect returns the bytes that are in both sets. It is quickest if s is the shorter list.
func (s Set) Intersect(other Set) (both Set) {
	for _, r := range s {
		for _, o := range other.from(r.Offset) {
			if o.Offset >= r.End() {
				break
			}
			start := max(r.Offset, o.Offset)
			both = both.Append(Range{start, min(r.End(), o.End()) - start})
		}
	}
	return both
}

// Subtract returns the bytes that other lacks.
func (s Set) Subtract(other Set) (rest Set) {
	for _, r := range s {
		start := r.Offset
		for _, o := range (Set{r}).Intersect(other) {
			rest = rest.Append(Range{start, o.Offset - start})
			start = o.End()
		}
		rest = rest.Append(Range{start, r.End() - start})
	}
	return rest
}

// Inner returns the aligned units that lie wholly in the set.
func (s Set) Inner(unit int64) (inner Set) {
	for _, r := range s {
		start := (r.Offset + unit - 1) / unit * unit
		inner = inner.Append(Range{start, r.End()/unit*unit - start})
	}
	return inner
}

// Outer returns the aligned units that have any byte in the set.
func (s Set) Outer(unit int64) (outer Set) {
	for _, r := range s {
		start := r.Offset / unit * unit
		outer = outer.Append(Range{start, (r.End()+unit-1)/unit*unit - start})
	}
	return outer
}

// First returns the lowest bytes of the set, up to a number.
func (s Set) First(bytes int64) (first Set) {
	for _, r := range s {
		first = first.Append(Range{r.Offset, min(r.Size, bytes)})
		bytes -= r.Size
	}
	return first
}

// Largest returns the set without all but its n largest ranges.
func (s Set) Largest(n int) Set {
	if len(s) <= n {
		return s
	}
	bySize := slices.SortedFunc(slices.Values(s), func(a, b Range) int { return cmp.Compare(b.Size, a.Size) })
	return Of(s[len(s)-1].End(), bySize[:n])
}
