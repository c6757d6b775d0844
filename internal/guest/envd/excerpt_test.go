package envd

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestAnExcerptHasTheEndsOfAnyOutput(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 1))
		e := Excerpt{Head: random.IntN(9000), Tail: 1 + random.IntN(9000)}
		var all []byte
		var streams []string
		for range random.IntN(40) {
			// Now and then a chunk repeats what came before, as when the host asks twice.
			start := len(all) - random.IntN(2)*random.IntN(len(all)+1)
			stream := []string{Stdout, Stderr}[random.IntN(2)]
			for range random.IntN(1 << random.IntN(14)) {
				all, streams = append(all, byte(random.Uint32())), append(streams, stream)
			}
			e.Add(Chunk{stream, int64(start), bytes.Clone(all[start:])})
		}
		from := random.IntN(len(all) + 1)
		kept := make([]bool, len(all))
		for _, c := range e.From(int64(from)) {
			for i, b := range c.Data {
				at := int(c.Offset) + i
				if all[at] != b || streams[at] != c.Stream || kept[at] {
					t.Fatalf("seed %d: the byte at %d is wrong or repeated", seed, at)
				}
				kept[at] = true
			}
		}
		for at := range kept {
			if want := at >= from && (at < e.Head || at >= len(all)-e.Tail); kept[at] != want || e.Total != int64(len(all)) {
				t.Fatalf("seed %d: the byte at %d of %d is kept: %v", seed, at, len(all), kept[at])
			}
		}
	}
}
