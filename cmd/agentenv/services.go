package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"agentenv/imagecache"
	"agentenv/internal/localrpc"
	"agentenv/settings"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/qemu"
)

// The roles of our processes, which name their commands, sockets and units.
const (
	adminRole  = "admin"
	storeRole  = "store"
	imagesRole = "images"
)

// helperCommand is a command that the server starts. It is told its folders, so it cannot disagree with the server about them.
func helperCommand(use, short string, run func(*cobra.Command, *settings.Settings) error) *cobra.Command {
	return &cobra.Command{
		Use: use + " DATA_DIR RUN_DIR", Short: short, Hidden: true, Args: cobra.ExactArgs(2), PersistentPreRun: noSettings,
		RunE: func(cmd *cobra.Command, args []string) error {
			return run(cmd, &settings.Settings{DataDir: args[0], RunDir: args[1]})
		},
	}
}

func noSettings(*cobra.Command, []string) {}

// lock keeps a second process with the same role off the data folder, for as long as this one lives.
func lock(s *settings.Settings, role string) error {
	fd, err := syscall.Open(s.Data(role+".lock"), syscall.O_CREAT|syscall.O_RDWR|syscall.O_CLOEXEC, 0o600)
	if err == nil {
		err = syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB)
	}
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return fmt.Errorf("another %s service is using %s", role, s.DataDir)
	}
	return err
}

func (*app) storeCommand() *cobra.Command {
	return helperCommand(storeRole, "Serve the memory and disks of all VMs", func(cmd *cobra.Command, s *settings.Settings) error {
		if err := lock(s, storeRole); err != nil {
			return err
		}
		store, err := snapshots.Open(s.Data("snapshots"), s.RunDir, imagecache.NewClient(s.Socket(imagesRole)))
		if err != nil {
			return err
		}
		defer store.Close()
		l, err := localrpc.Listen(s.Socket(storeRole))
		if err != nil {
			return err
		}
		return localrpc.Serve(cmd.Context(), l, store.Handler())
	})
}

func (*app) imagesCommand() *cobra.Command {
	return helperCommand(imagesRole, "Pull and serve images", func(cmd *cobra.Command, s *settings.Settings) error {
		if err := lock(s, imagesRole); err != nil {
			return err
		}
		l, err := localrpc.Listen(s.Socket(imagesRole))
		if err != nil {
			return err
		}
		if err := confineTo(s.Data("images")); err != nil {
			return fmt.Errorf("drop privileges: %w", err)
		}
		cache, err := imagecache.Open(".")
		if err != nil {
			return err
		}
		return localrpc.Serve(cmd.Context(), l, cache.Handler())
	})
}

// confineTo becomes the user nobody, working in dir. Only root can enter the folder above,
// so this process can reach nothing else in it, and no other of that user can reach dir.
func confineTo(dir string) error {
	uid, gid := 65534, 65534
	if nobody, err := user.Lookup("nobody"); err == nil {
		uid, _ = strconv.Atoi(nobody.Uid)
		gid, _ = strconv.Atoi(nobody.Gid)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	// A data folder restored from a backup may have other owners.
	if err := filepath.WalkDir(dir+"/", func(path string, _ fs.DirEntry, err error) error {
		return errors.Join(err, os.Lchown(path, uid, gid))
	}); err != nil {
		return err
	}
	return errors.Join(os.Chdir(dir), syscall.Setgroups(nil), syscall.Setgid(gid), syscall.Setuid(uid))
}

const (
	jailName = "jail"
	qemuName = "launch-qemu"
)

func slotCommand(use, short string, become func() error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Hidden: true, Args: cobra.NoArgs, PersistentPreRun: noSettings,
		RunE: func(*cobra.Command, []string) error { return become() },
	}
}

func jailCommand() *cobra.Command {
	return slotCommand(jailName, "Confine a slot and become its VMM", vmunit.Jail)
}

func qemuCommand() *cobra.Command {
	return slotCommand(qemuName, "Wait in a slot, then become QEMU", qemu.Launch)
}
