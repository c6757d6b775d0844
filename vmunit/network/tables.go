package network

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// table is a limit of the kernel that all slots of a host share.
type table struct {
	sysctl, holds string
	needed        int
}

// hostShare is the room that each table keeps for the host's own use, and for idle slots.
const hostShare = 8192

// connectionTables have room for every guest at its limit. An entry takes memory only while it is in use.
func connectionTables(guests, connections int) []table {
	const unlimitedGuest, mostEntries = 4096, 1 << 24
	if connections == 0 {
		connections = unlimitedGuest
	}
	entries := min(guests*min(connections, mostEntries)+8*hostShare, mostEntries)
	return []table{
		// The kernel walks all buckets whenever a namespace ends, so there are no more than keep the chains short.
		{"net.netfilter.nf_conntrack_buckets", "buckets for tracked connections", entries / 8},
		{"net.netfilter.nf_conntrack_max", "tracked connections", entries},
	}
}

// slotTables are the other limits that a full host could reach. The neighbour table is not one, since it does not count our permanent entries.
func slotTables(guests int) []table {
	return []table{
		{"user.max_net_namespaces", "network namespaces", guests + hostShare/8},
		{"user.max_mnt_namespaces", "mount namespaces", guests + hostShare/8},
		{"user.max_ipc_namespaces", "IPC namespaces", guests + hostShare/8},
		{"kernel.pid_max", "process IDs", 12*guests + hostShare},
		{"kernel.threads-max", "threads", 12*guests + hostShare},
		{"fs.file-max", "open files", 128*guests + hostShare},
		// systemd watches two files of each unit's cgroup.
		{"fs.inotify.max_user_watches", "inotify watches", 2*guests + hostShare/2},
	}
}

func (t table) path(root string) string {
	return filepath.Join(root, strings.ReplaceAll(t.sysctl, ".", "/"))
}

// tooSmall returns a table's size, and whether that is less than needed. One that the kernel lacks, or has not loaded yet, is not too small.
func (t table) tooSmall(root string) (size int, small bool) {
	text, _ := os.ReadFile(t.path(root))
	size, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return size, err == nil && size > 0 && size < t.needed
}

const sysctlDir = "/proc/sys"

// Finding is a limit of the kernel that a full host would reach.
type Finding struct{ Problem, Remedy string }

func (f Finding) String() string { return f.Problem + "; " + f.Remedy }

// CheckTables compares the kernel's limits with what limits.max_running guests need, each with network.max_connections connections.
func CheckTables(guests, connections int) []Finding {
	return checkTables(sysctlDir, guests, connections)
}

func checkTables(root string, guests, connections int) (findings []Finding) {
	for _, t := range append(connectionTables(guests, connections), slotTables(guests)...) {
		if size, small := t.tooSmall(root); small {
			findings = append(findings, Finding{
				Problem: fmt.Sprintf("the kernel allows %d %s, and %d sandboxes can need %d", size, t.holds, guests, t.needed),
				Remedy:  fmt.Sprintf("set %s = %d in /etc/sysctl.d on the host and run sysctl --system, or lower limits.max_running", t.sysctl, t.needed),
			})
		}
	}
	return findings
}

// growConnectionTables never shrinks one. It fails in a container, since only the host's first namespace may set them.
func growConnectionTables(root string, guests, connections int) error {
	for _, t := range connectionTables(guests, connections) {
		if _, small := t.tooSmall(root); !small {
			continue
		}
		if err := os.WriteFile(t.path(root), []byte(strconv.Itoa(t.needed)), 0); err != nil {
			return err
		}
	}
	return nil
}
