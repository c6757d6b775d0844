package kernel

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

func TestPruneKeepsWhatIsNeededOrBeingMade(t *testing.T) {
	dir := t.TempDir()
	for name, age := range map[string]time.Duration{"current": 2 * workLife, "old": 0, "unpack-now": 0, "unpack-left": 2 * workLife} {
		path, then := filepath.Join(dir, name), time.Now().Add(-age)
		if err := errors.Join(os.MkdirAll(path+"/inner", 0o700), os.Chtimes(path, then, then)); err != nil {
			t.Fatal(err)
		}
	}
	err := Prune(dir, func(id string) bool { return id == "current" })
	if left, _ := filepath.Glob(dir + "/*"); err != nil || !slices.Equal(left, []string{dir + "/current", dir + "/unpack-now"}) {
		t.Errorf("left %q, %v", left, err)
	}
}
