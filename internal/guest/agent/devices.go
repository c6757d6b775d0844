package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// addDevices does the little that udev would.
func addDevices() error {
	var errs []error
	for link, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		errs = append(errs, os.Symlink("/proc/self/fd"+target, "/dev/"+link))
	}
	// Opening one of these nodes loads its module.
	index, _ := os.ReadFile(modulesDir() + "/modules.devname")
	for line := range strings.Lines("tun net/tun c10:200\n" + string(index)) {
		var module, name string
		var major, minor uint32
		if _, err := fmt.Sscanf(line, "%s %s c%d:%d", &module, &name, &major, &minor); err != nil {
			continue
		}
		path := "/dev/" + name
		errs = append(errs, os.MkdirAll(filepath.Dir(path), 0o755))
		if err := unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(major, minor))); !errors.Is(err, fs.ErrExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(append(errs, os.Chmod("/dev/net/tun", 0o666), os.Chmod("/dev/fuse", 0o666), useAsModprobe("/proc"))...)
}

// useAsModprobe has the kernel call the agent for modules. proc is a mount of /proc in which the agent is process 1.
func useAsModprobe(proc string) error {
	return writeControl("/proc/sys/kernel/modprobe", proc+"/1/exe")
}
