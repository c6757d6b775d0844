// Package ids makes unguessable names.
package ids

import (
	"crypto/rand"
	"encoding/hex"
	"regexp"
	"strings"
)

// Length is that of what New returns.
const Length = 20

// New returns 20 characters of [a-z2-7]: 100 random bits that fit in a DNS label and a unit name.
func New() string {
	return strings.ToLower(rand.Text()[:Length])
}

// Hex returns n random bytes in hexadecimal.
func Hex(n int) string {
	b := make([]byte, n)
	_, _ = rand.Read(b) // never fails
	return hex.EncodeToString(b)
}

var plain = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

// Valid reports whether id is safe to use as a file name.
func Valid(id string) bool {
	return plain.MatchString(id)
}
