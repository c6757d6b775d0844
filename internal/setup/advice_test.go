package setup

import (
	"maps"
	"strings"
	"testing"
	"testing/fstest"

	"agentenv/vmunit"
)

func TestAdvice(t *testing.T) {
	const (
		mounts, arp = "proc/self/mounts", "proc/net/stat/arp_cache"
		nx, itlb    = "sys/module/kvm/parameters/nx_huge_pages", "sys/devices/system/cpu/vulnerabilities/itlb_multihit"
		plain       = "proc /proc proc rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n"
	)
	type files = map[string]string
	tuned := files{mounts: strings.Replace(plain, "nsdelegate", "nsdelegate,favordynmods", 1), nx: "N\n", itlb: "KVM: Mitigation: Split huge pages\n",
		"proc/swaps": "Filename Type\n/dev/dm-1 partition\n/dev/zram0 partition\n", "sys/block/dm-1/dm/uuid": "CRYPT-PLAIN-swap\n",
		arp: "entries allocs table_fulls\n00000002 0000000a 00000000\n"}
	pinned := "firecracker/" + Firecracker.Version[1:]
	for _, c := range []struct {
		vmm     string
		changes files
		ending  string
	}{
		{pinned, nil, ""},
		{"firecracker/1.100.0", nil, ""},
		{"firecracker/1.16.1", nil, "setup --if-needed"},
		{pinned, files{mounts: plain}, "remount,rw,nsdelegate,favordynmods /sys/fs/cgroup, and boot with cgroup_favordynmods=true"},
		{pinned, files{mounts: plain, itlb: "Not affected\n"}, "kvm.nx_huge_pages=never, which is safe on this CPU"},
		{pinned, files{mounts: plain, nx: "never\n"}, ""},
		{pinned, files{mounts: "tmpfs /sys/fs/cgroup tmpfs ro 0 0\ncgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n"}, "unified_cgroup_hierarchy=1"},
		{pinned, files{"proc/sys/kernel/yama/ptrace_scope": "3\n"}, "reboot"},
		{pinned, files{"proc/swaps": "Filename Type\n"}, "add encrypted swap if they should"},
		{pinned, files{"sys/block/dm-1/dm/uuid": "LVM-abc\n"}, "a random key at each boot"},
		{"qemu/7.2.0", files{mounts: plain}, ""},
		{"qemu/7.2.0", files{arp: tuned[arp] + "00000002 00000000 000000a0\n"}, "sysctl --system"},
	} {
		all, root := maps.Clone(tuned), fstest.MapFS{}
		maps.Copy(all, c.changes)
		for path, text := range all {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		notes := Advice(root, vmunit.ParseIdentity(c.vmm))
		if len(notes) != min(1, len(c.ending)) || !strings.HasSuffix(strings.Join(notes, ""), c.ending) {
			t.Errorf("%s with %q: %q", c.vmm, c.changes, notes)
		}
	}
}
