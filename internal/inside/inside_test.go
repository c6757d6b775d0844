package inside

import (
	"math/rand/v2"
	"net/netip"
	"testing"
)

func TestRange(t *testing.T) {
	for text, want := range map[string]bool{
		"203.0.113.1": false, "2001:db8::1": false, "64:ff9b::203.0.113.1": false, "10.1.2.3": true, "0.0.0.0": true, "::": true, "::1": true,
		"::ffff:127.0.0.1": true, "fd00::1": true, "fe80::1%lo": true, "64:ff9b::10.0.0.1": true, "2002:a00:1::": true, "2001:db8::1%lo": true,
	} {
		if IsInternal(netip.MustParseAddr(text)) != want {
			t.Errorf("%s: want %v", text, want)
		}
	}
}

func TestWithoutLeavesExactlyTheRest(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	near := func() netip.Addr {
		return netip.AddrFrom4([4]byte{byte(10 + rng.IntN(2)), 0, byte(rng.IntN(2)), byte(rng.IntN(256))})
	}
	for range 200 {
		holes := []netip.Prefix{netip.PrefixFrom(near(), 22+rng.IntN(11)), netip.PrefixFrom(near(), 1+rng.IntN(32))}
		rest := Without(IPv4, holes)
		for range 200 {
			if a := near(); Within(rest, a) != (Within(IPv4, a) && !Within(holes, a)) {
				t.Fatalf("%v without %v", a, holes)
			}
		}
	}
}
