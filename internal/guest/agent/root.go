package agent

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
)

// mountRoot makes the image the root of the guest, and starts its init if it has one.
func (a *agent) mountRoot(m guest.Mount) error {
	a.mu.Lock()
	mounted := a.root != nil
	a.mu.Unlock()
	if mounted {
		return errors.New("an image is mounted already")
	}
	disk, err := switchRoot(m.GrowDiskMiB)
	if err != nil {
		return err
	}
	if err := errors.Join(a.freeBlocks.follow(disk.top), addDevices()); err != nil {
		return err
	}
	a.disk.Store(&disk)
	a.mu.Lock()
	a.root = &m.Root
	a.mu.Unlock()
	go a.activity.sampleForever(a.cache.after)
	if disk.used { // its files are those of an earlier sandbox, and must not be changed
		clearStaleLocks()
		a.trust.load()
		updatePathProfile(m.Root)
	} else if err := a.adaptImage(m.Root); err != nil {
		return err
	}
	// A sandbox is of use without these, and a disk that is full or odd must still start.
	for _, name := range containerFolders {
		if err := disk.bindContainerFolder(name); err != nil {
			a.activity.log("/var/lib/%s stays on the overlay, where containers cannot keep their layers: %v", name, err)
		}
	}
	// What a step of a build puts in /run belongs to the image.
	if !m.BuildStep || m.Init == guest.InitSystemd {
		if err := mountRun(); err != nil {
			a.activity.log("/run is not set up as usual: %v", err)
		}
	}
	if err := shareMounts(); err != nil {
		return err
	}
	if !disk.used {
		// Write the files out now, so that they are part of the template's disk. Otherwise each sandbox would write its own copy.
		unix.Sync()
	}
	a.init.start(m)
	return nil
}

// adaptImage gives a new disk the files and accounts that every sandbox has.
func (a *agent) adaptImage(root guest.Root) error {
	if err := a.addRuntimeFiles(root); err != nil {
		return err
	}
	if err := addDefaultAccounts(root); err != nil {
		return fmt.Errorf("add the default accounts: %w", err)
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
	return nil
}

// addRuntimeFiles adds the files that a container runtime would. They are written to the writable drive.
func (a *agent) addRuntimeFiles(root guest.Root) error {
	errs := []error{os.MkdirAll("/etc/profile.d", 0o755), makeSticky("/tmp")}
	if _, err := os.Stat("/bin/sh"); err != nil {
		errs = append(errs, os.MkdirAll("/bin", 0o755), os.RemoveAll("/bin/sh"), os.Symlink(modulesDir()+"/"+guest.Shell, "/bin/sh"))
	}
	if _, err := os.Lstat("/etc/mtab"); err != nil {
		errs = append(errs, os.Symlink("../proc/self/mounts", "/etc/mtab"))
	}
	for path, content := range map[string]string{
		"/etc/hostname":    hostname + "\n",
		"/etc/hosts":       "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 " + hostname + "\n",
		"/etc/resolv.conf": "nameserver " + strings.Join(a.network.resolvers, "\nnameserver ") + "\n",
		pathProfileFile:    pathProfile(root),
	} {
		// In an image these are often links that lead nowhere.
		errs = append(errs, os.RemoveAll(path), os.WriteFile(path, []byte(content), 0o644))
	}
	return errors.Join(errs...)
}
