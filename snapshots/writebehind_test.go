package snapshots

import (
	"bytes"
	"strings"
	"syscall"
	"testing"
)

func TestAWriteThatAnEarlySyncLostFailsTheLastSync(t *testing.T) {
	d := newDraft(newLayerSet(t.TempDir(), nil).empty())
	if err := d.writeAt(bytes.Repeat([]byte{1}, BlockSize), 0); err != nil {
		t.Fatal(err)
	}
	l := d.layer
	l.syncEarly(func() error {
		// This is what a failed write looks like once its page has left the cache.
		if _, err := l.file.WriteAt(zeroBlock[:], blockOffset(0)); err != nil {
			t.Fatal(err)
		}
		return syscall.EIO
	})
	defer d.seal().close()
	if err := l.persist(); err == nil || !strings.Contains(err.Error(), "does not match its checksum") {
		t.Errorf("persist = %v", err)
	}
}
