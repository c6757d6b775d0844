package vmunit

import (
	"fmt"
	"strconv"
	"syscall"

	sd "github.com/coreos/go-systemd/v22/dbus"
)

const (
	slice = "agentenv.slice"
	// shutdownUnit pauses the sandboxes as it stops, so their VMs must stop after it.
	shutdownUnit = "agentenv-shutdown.service"
)

// These mirror the D-Bus types of the properties that take them.
type (
	bindPath struct {
		From, To      string
		IgnoreMissing bool
		Flags         uint64
	}
	deviceAccess struct{ Path, Access string }
	allowList    struct {
		Allow bool
		Names []string
	}
	addressRange struct {
		Family  int32
		Address []byte
		Bits    uint32
	}
)

// vmProperties confines a VMM as Firecracker's jailer would: an empty root, a user and network of its own, and no privilege.
func vmProperties(spec unitSpec, storeUnit string) ([]sd.Property, error) {
	var writable, readOnly []bindPath
	for _, b := range spec.Binds {
		if b.ReadOnly {
			readOnly = append(readOnly, bindPath{From: b.From, To: b.To})
		} else {
			writable = append(writable, bindPath{From: b.From, To: b.To})
		}
	}
	var devices []deviceAccess
	groups := []string{}
	for _, device := range spec.Program.Devices {
		var stat syscall.Stat_t
		if err := syscall.Stat(device, &stat); err != nil {
			return nil, fmt.Errorf("find %s: %w", device, err)
		}
		if stat.Gid != 0 { // as /dev/kvm belongs to the group kvm
			groups = append(groups, strconv.Itoa(int(stat.Gid)))
		}
		writable = append(writable, bindPath{From: device, To: device})
		devices = append(devices, deviceAccess{device, "rw"})
	}
	properties := []sd.Property{
		sd.PropDescription("agentenv idle slot"), command("ExecStart", spec.argv()), sd.PropType("exec"), sd.PropSlice(slice),
		sd.PropBindsTo(storeUnit), sd.PropAfter(storeUnit), sd.PropBefore(shutdownUnit),
		property("RemainAfterExit", true),
		property("KillSignal", int32(syscall.SIGKILL)),
		property("StandardOutputFileToAppend", spec.Output),
		property("StandardError", "inherit"),

		property("RootDirectory", spec.root()),
		property("MountAPIVFS", false),
		property("BindPaths", writable),
		property("BindReadOnlyPaths", readOnly),
		property("DevicePolicy", "closed"),
		property("DeviceAllow", devices),
		property("SupplementaryGroups", groups),
		property("CapabilityBoundingSet", uint64(0)),
		property("RestrictNamespaces", uint64(0)),
		property("RestrictAddressFamilies", allowList{true, []string{"AF_UNIX"}}),
		property("IPAddressDeny", []addressRange{{syscall.AF_INET, make([]byte, 4), 0}, {syscall.AF_INET6, make([]byte, 16), 0}}),
		property("SystemCallArchitectures", []string{"native"}),
		property("SystemCallFilter", allowList{true, []string{"@system-service", "seccomp"}}),
		property("SystemCallFilter", allowList{false, []string{"@privileged", "@resources"}}),
		property("SystemCallErrorNumber", int32(syscall.EPERM)),
		property("MemoryDenyWriteExecute", !spec.Program.JIT),
		// The host's OOM killer should take one VM before the store, which would take them all.
		property("OOMScoreAdjust", int32(500)),
		property("UMask", uint32(0o077)),
		property("TasksMax", uint64(256)),
		property("LimitNOFILE", uint64(vmmOpenFiles)),
		property("LimitNOFILESoft", uint64(vmmOpenFiles)),
		property("LimitCORE", uint64(0)),
	}
	for _, on := range []string{
		"DynamicUser", "PrivateNetwork", "PrivateIPC", "NoNewPrivileges", "LockPersonality", "RestrictRealtime", "RestrictSUIDSGID",
		"ProtectClock", "ProtectKernelModules", "ProtectKernelLogs",
	} {
		properties = append(properties, property(on, true))
	}
	return append(properties, spec.Limits.properties()...), nil
}

func (l limits) properties() []sd.Property {
	const oneCPU = 1_000_000 // microseconds each second
	return []sd.Property{property("MemoryMax", uint64(l.memoryMiB)<<20), property("CPUQuotaPerSecUSec", uint64(l.cpus)*oneCPU)}
}
