package settings

import (
	"bytes"
	"fmt"
	"regexp"
	"strconv"

	"github.com/dustin/go-humanize"
)

// Size is a number of bytes, written with or without a unit.
type Size int64

// thousands matches a size whose commas separate thousands. Other commas are refused: the library drops them, and would read 1,5GiB as 15GiB.
var thousands = regexp.MustCompile(`^[1-9]\d{0,2}(,\d{3})+([^\d,][^,]*)?$`)

// UnmarshalText reads a size such as 20GiB.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	if err != nil || n > 1<<60 || bytes.ContainsRune(text, ',') && !thousands.Match(text) {
		return fmt.Errorf(`%q is not a size such as "20GiB" or "500MB"`, text)
	}
	*s = Size(n)
	return nil
}

// MarshalText writes the number of bytes.
func (s Size) MarshalText() ([]byte, error) { return strconv.AppendInt(nil, int64(s), 10), nil }
