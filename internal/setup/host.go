package setup

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"

	"agentenv/vmunit/network"
)

// Requirement is one thing that the host must have.
type Requirement struct {
	Name   string
	Remedy string
	// Package is set for what our own package depends on.
	Package bool
	check   func() error
}

// Check returns nil, or an error that names the requirement and the remedy.
func (r Requirement) Check() error {
	if err := r.check(); err != nil {
		return fmt.Errorf("%s: %w; %s", r.Name, err, r.Remedy)
	}
	return nil
}

func device(path string) func() error {
	return func() error {
		f, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		return f.Close()
	}
}

func program(name, debianPackage string) Requirement {
	return Requirement{name, "install the package " + debianPackage, true, func() error {
		_, err := exec.LookPath(name)
		return err
	}}
}

// ServerRequirements are what a server needs to run sandboxes, besides a VMM.
var ServerRequirements = []Requirement{
	{"x86-64", "agentenv has no guest for other processors", false, func() error {
		if runtime.GOARCH != "amd64" {
			return errors.New("this host is " + runtime.GOARCH)
		}
		return nil
	}},
	{"root", "run it with sudo", false, func() error {
		if os.Geteuid() != 0 {
			return errors.New("mounts and network namespaces need it")
		}
		return nil
	}},
	{"FUSE", "run modprobe fuse, and in a container pass /dev/fuse in", false, device("/dev/fuse")},
	{"tun", "run modprobe tun, and in a container pass /dev/net/tun in", false, device("/dev/net/tun")},
	{"nftables", "run modprobe nf_tables, and in a container grant CAP_NET_ADMIN", false, network.CheckNftables},
	program("mkfs.ext4", "e2fsprogs"),
}

// SetupRequirements are what setup needs besides, even with local files.
var SetupRequirements = []Requirement{program("dpkg-deb", "dpkg"), program("depmod", "kmod")}

// FirstUnmet returns the error of the first requirement that the host lacks. Later ones often fail for the same cause.
func FirstUnmet(requirements []Requirement) error {
	for _, r := range requirements {
		if err := r.Check(); err != nil {
			return err
		}
	}
	return nil
}
