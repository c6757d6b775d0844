package guest

import (
	"errors"
	"io/fs"
	"strings"
	"testing"
)

func TestCheckMountPath(t *testing.T) {
	for _, path := range []string{"/mnt/data", "/home/user", "/process", "/usr/local", "/a b", "/run/cache"} {
		if err := CheckMountPath(path); err != nil {
			t.Error(err)
		}
	}
	for _, path := range []string{"", "data", "/", "/a/", "/a//b", "/a/../b", "/proc", "/dev/shm/x", "/usr", "/run/agentenv/x", "/a\nb", "/" + strings.Repeat("n", 256)} {
		if err := CheckMountPath(path); !errors.Is(err, fs.ErrInvalid) {
			t.Errorf("%q: %v", path, err)
		}
	}
}
