package tree

import (
	"errors"
	"io"
	"strconv"
	"strings"
	"syscall"
)

// tidy drops what a crash has left on the host and the database does not count: uploads, removed files, and unsynced tails.
func (v *Volume) tidy() error {
	for {
		names, err := v.folder.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return hostError(err)
		}
		for _, name := range names {
			if err := tidyFile(v, name); err != nil {
				return err
			}
		}
	}
}

func tidyFile(v *Volume, name string) error {
	digits, _, _ := strings.Cut(name, ".")
	number, _ := strconv.ParseUint(digits, 10, 64) // no inode has the number 0
	i, err := v.Stat(number)
	if err != nil && !errors.Is(err, syscall.ESTALE) {
		return nil // the content of a damaged record may be all that can be saved, and the other files are still of use
	}
	if name != i.file() || i.Size == 0 {
		return hostError(v.files.Remove(name))
	}
	info, err := v.files.Stat(name)
	if err == nil && info.Size() > i.Size {
		err = cut(v.files, i)
	}
	return hostError(err)
}
