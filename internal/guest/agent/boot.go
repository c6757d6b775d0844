package agent

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest/memmap"
)

const hostname = "sandbox"

// kernel is what a boot has set up. The handles keep working whatever the sandbox mounts or unmounts.
type kernel struct {
	network network
	// cgroup is the one that holds all processes but the agent.
	cgroup *os.Root
	// topCgroup holds the agent too.
	topCgroup *os.Root
	resizer   *resizer
	// memmap is nil if the kernel does not describe itself.
	memmap *memmap.Map
	// proc shows processes by the agent's numbers for them.
	proc *os.Root
}

// boot brings up everything but the root filesystem. What it leaves is the blank snapshot.
func boot() (k kernel, err error) {
	if err := mountAll(kernelMounts); err != nil {
		return k, err
	}
	files, _ := filepath.Glob("/modules/*")
	for _, file := range files {
		if err := loadModule(file); err != nil {
			return k, err
		}
	}
	if err := errors.Join(os.RemoveAll("/modules"), unix.Sethostname([]byte(hostname)), setLimits()); err != nil {
		return k, err
	}
	if k.proc, err = os.OpenRoot("/proc"); err != nil {
		return k, err
	}
	if k.memmap, err = locateMemmap(); err != nil {
		log.Printf("free memory will not go back to the host: %v", err)
	}
	k.resizer = new(resizer)
	if k.cgroup, k.resizer.memoryLimit, err = setUpCgroups(); err != nil {
		return k, fmt.Errorf("set up cgroups: %w", err)
	}
	k.resizer.cgroup = k.cgroup
	if k.resizer.system, err = os.OpenRoot("/sys/devices/system"); err != nil {
		return k, err
	}
	if k.topCgroup, err = os.OpenRoot(cgroupRoot); err != nil {
		return k, err
	}
	if k.network, err = networkFromParams(); err != nil {
		return k, fmt.Errorf("read the network from the kernel's parameters: %w", err)
	}
	return k, k.network.configure()
}

func locateMemmap() (*memmap.Map, error) {
	if err := errors.Join(
		// The host goes on reading the same places for as long as the VM lives, so no other kernel may take over.
		writeControl("/proc/sys/kernel/kexec_load_disabled", "1"),
		// Each CPU keeps some freed pages for itself, which do not show as free. By default they can be an eighth of all.
		writeControl("/proc/sys/vm/percpu_pagelist_high_fraction", "512"),
	); err != nil {
		return nil, err
	}
	kcore, err := os.Open("/proc/kcore")
	if err != nil {
		return nil, err
	}
	defer kcore.Close()
	return memmap.Locate(kcore)
}

// sysctls are the settings in which Docker or a booted Debian allows more than the kernel's defaults do.
var sysctls = map[string]string{
	"fs/file-max":                         "9223372036854775807",
	"fs/inotify/max_user_instances":       "1024",
	"fs/inotify/max_user_watches":         "131072",
	"kernel/keys/maxkeys":                 "20000",
	"kernel/pid_max":                      "4194304",
	"net/ipv4/ip_unprivileged_port_start": "0",
	"net/ipv4/ping_group_range":           "0 2147483647",
	"vm/max_map_count":                    "1048576",
}

func setLimits() error {
	errs := []error{
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 65536, Max: 1 << 20}),
		// The sandbox's cgroup limits the processes of all users together.
		unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
	}
	for name, value := range sysctls {
		errs = append(errs, writeControl("/proc/sys/"+name, value))
	}
	return errors.Join(errs...)
}

func writeControl(path, value string) error { return os.WriteFile(path, []byte(value), 0) }
