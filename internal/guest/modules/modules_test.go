package modules

import (
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var tree = fstest.MapFS{
	"modules.dep": {Data: []byte(`kernel/fs/ext4.ko.xz: kernel/fs/jbd2.ko.xz kernel/lib/crc16.ko.xz
kernel/fs/jbd2.ko.xz: kernel/lib/crc16.ko.xz
kernel/lib/crc16.ko.xz:
kernel/md/dm-mod.ko:
kernel/net/virtio_net.ko.xz:
`)},
	"modules.builtin": {Data: []byte("kernel/net/af-unix.ko\n")},
	"modules.alias": {Data: []byte(`# Aliases extracted from modules themselves.
alias fs-ext4 ext4
alias virtio:d00000001v* virtio_net
alias both crc16
alias both dm-mod
`)},
}

func TestResolve(t *testing.T) {
	for names, want := range map[string][]string{
		"ext4":                      {"crc16", "jbd2", "ext4"},
		"jbd2 ext4 crc16":           {"crc16", "jbd2", "ext4"},
		"dm_mod":                    {"dm_mod"},
		"dm-mod":                    {"dm_mod"},
		"fs_ext4":                   {"crc16", "jbd2", "ext4"},
		"virtio:d00000001v00001AF4": {"virtio_net"},
		"both":                      {"crc16", "dm_mod"},
		"af_unix":                   nil,
	} {
		files, err := Resolve(tree, strings.Fields(names)...)
		var got []string
		for _, file := range files {
			got = append(got, Name(file))
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%s needs %q, want %q: %v", names, files, want, err)
		}
	}
}

func TestAnUnknownModuleIsNamed(t *testing.T) {
	if files, err := Resolve(tree, "ext4", "zfs"); files != nil || err == nil || !strings.Contains(err.Error(), "no module zfs") {
		t.Errorf("got %q, %v", files, err)
	}
}
