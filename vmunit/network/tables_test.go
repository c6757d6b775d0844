package network

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func fakeSysctls(t *testing.T, values map[string]string) string {
	root := t.TempDir()
	for name, value := range values {
		path := table{sysctl: name}.path(root)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(value+"\n"), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestSmallTablesAreFoundAndThoseOfConnectionsGrown(t *testing.T) {
	root := fakeSysctls(t, map[string]string{
		"net.netfilter.nf_conntrack_max": "262144", "net.netfilter.nf_conntrack_buckets": "9000000",
		"kernel.pid_max": "16384", "fs.file-max": "9223372036854775807",
	})
	if found := checkTables(root, 10, 4096); found != nil {
		t.Errorf("ten guests: %v", found)
	}
	found := checkTables(root, 1024, 4096)
	if len(found) != 2 || !strings.Contains(found[0].Remedy, "nf_conntrack_max = 4259840") || !strings.Contains(found[1].Problem, "16384 process IDs") {
		t.Errorf("1024 guests: %v", found)
	}
	if err := growConnectionTables(root, 1024, 4096); err != nil {
		t.Fatal(err)
	}
	if found := checkTables(root, 1024, 4096); len(found) != 1 {
		t.Errorf("after growing: %v", found)
	}
	if size, _ := connectionTables(1024, 4096)[0].tooSmall(root); size != 9000000 {
		t.Errorf("a table that was large enough now has %d", size)
	}
}
