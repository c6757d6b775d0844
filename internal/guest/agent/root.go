package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

// pathVariable carries PATH past /etc/profile, which resets it in the login shells that the SDKs use.
const pathVariable = "AGENTENV_PATH"

// mountRoot lays the writable drive over the image and makes that the root of the guest.
func (a *agent) mountRoot(root guest.Root) error {
	a.mu.Lock()
	mounted := a.root != nil
	a.mu.Unlock()
	if mounted {
		return errors.New("an image is mounted already")
	}
	used, err := switchRoot()
	if err != nil {
		return err
	}
	if err := addDevices(); err != nil {
		return err
	}
	a.mu.Lock()
	a.root = &root
	a.mu.Unlock()
	go a.activity.sampleForever()
	if used { // the disk is that of an earlier sandbox, whose files must not be changed
		return nil
	}
	if err := a.addRuntimeFiles(); err != nil {
		return err
	}
	if err := addDefaultUser(); err != nil {
		return fmt.Errorf("add the account %s: %w", defaultUser, err)
	}
	owner, err := a.account("")
	if err != nil {
		return fmt.Errorf("the image's USER: %w", err)
	}
	if root.WorkingDir != "" {
		if err := owner.mkdirAll(root.WorkingDir); err != nil {
			return fmt.Errorf("the image's WORKDIR: %w", err)
		}
	}
	// Write the files out now, so that they are part of the template's disk. Otherwise each sandbox would write its own copy.
	unix.Sync()
	return nil
}

// switchRoot reports whether the drive had been used before.
func switchRoot() (used bool, err error) {
	if err := mountAll([]mountPoint{
		{guest.ImageDevice, "/mnt/image", "erofs", unix.MS_RDONLY, ""},
		// A new drive reads as zeros, so its inode tables need no clearing.
		{guest.DiskDevice, "/mnt/disk", "ext4", unix.MS_NOATIME, "noinit_itable"},
	}); err != nil {
		return false, err
	}
	_, err = os.Stat("/mnt/disk/upper")
	used = err == nil
	if err := errors.Join(os.MkdirAll("/mnt/disk/upper", 0o755), os.MkdirAll("/mnt/disk/work", 0o755)); err != nil {
		return false, err
	}
	const layers = "lowerdir=/mnt/image,upperdir=/mnt/disk/upper,workdir=/mnt/disk/work,redirect_dir=on,index=on"
	if err := mountAll([]mountPoint{{"overlay", "/mnt/root", "overlay", unix.MS_NOATIME, layers}}); err != nil {
		return false, err
	}
	// An initramfs cannot be pivoted away from.
	if err := errors.Join(os.Chdir("/mnt/root"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/")); err != nil {
		return false, fmt.Errorf("switch root: %w", err)
	}
	return used, mountAll(slices.Concat(kernelMounts, []mountPoint{
		{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		{"tmpfs", "/dev/shm", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
		{guest.ModulesDevice, modulesDir(), "erofs", unix.MS_RDONLY, ""},
	}))
}

// addDevices does the little that udev would.
func addDevices() error {
	var errs []error
	for link, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		errs = append(errs, os.Symlink("/proc/self/fd"+target, "/dev/"+link))
	}
	return errors.Join(append(errs,
		os.MkdirAll("/dev/net", 0o755),
		unix.Mknod("/dev/net/tun", unix.S_IFCHR, int(unix.Mkdev(10, 200))),
		os.Chmod("/dev/net/tun", 0o666),
		os.Chmod("/dev/fuse", 0o666),
		os.WriteFile("/proc/sys/kernel/modprobe", []byte("/proc/1/exe"), 0),
	)...)
}

// addRuntimeFiles adds the files that a container runtime would. They are written to the writable drive.
func (a *agent) addRuntimeFiles() error {
	errs := []error{os.MkdirAll("/etc/profile.d", 0o755)}
	if os.Mkdir("/tmp", 0o777) == nil {
		errs = append(errs, os.Chmod("/tmp", 0o777|fs.ModeSticky))
	}
	if _, err := os.Stat("/bin/sh"); err != nil {
		errs = append(errs, os.MkdirAll("/bin", 0o755), os.RemoveAll("/bin/sh"), os.Symlink(modulesDir()+"/"+guest.Shell, "/bin/sh"))
	}
	for path, content := range map[string]string{
		"/etc/hostname":    hostname + "\n",
		"/etc/hosts":       "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 " + hostname + "\n",
		"/etc/resolv.conf": "nameserver " + strings.Join(a.network.resolvers, "\nnameserver ") + "\n",
		"/etc/profile.d/00-agentenv.sh": fmt.Sprintf(
			"if [ -n \"${%[1]s-}\" ]; then\n  export PATH=\"$%[1]s\"\n  unset %[1]s\nfi\n", pathVariable),
	} {
		// In an image these are often links that lead nowhere.
		errs = append(errs, os.RemoveAll(path), os.WriteFile(path, []byte(content), 0o644))
	}
	return errors.Join(errs...)
}
