package daemon

import (
	"errors"
	"os"
	"testing"
)

func TestAMirroredHomeHasTheSettingsAndItsOwnCaches(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	for range 2 { // as after a restart
		err := errors.Join(os.MkdirAll(from+"/.ecr", 0o700), os.MkdirAll(from+"/.aws", 0o700), os.WriteFile(from+"/.aws/config", nil, 0o600),
			mirrorHome(from, to), os.MkdirAll(to+"/.ecr/log", 0o700))
		if err != nil || !exists(to+"/.aws/config") || !exists(from+"/.aws/config") || exists(from+"/.ecr/log") {
			t.Fatalf("the settings are missing, or the cache is in the wrong home: %v", err)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
