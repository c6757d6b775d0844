package setup

import (
	"context"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// system is a root filesystem that is made from Debian's packages.
type system struct {
	suite    string
	packages []string
	// commands run inside it, after the packages have been installed.
	commands []string
}

// corePackages are what E2B's SDKs and their users expect of any template.
var corePackages = []string{
	"bash", "sudo", "python3", "python-is-python3", "python3-pip", "python3-venv", "git", "curl", "ca-certificates",
	"ncurses-bin", "ncurses-base", "procps", "iproute2", "iputils-ping", "kmod", "less", "netbase",
	"jq", "wget", "unzip", "zip", "xz-utils", "bzip2", "file", "socat", "openssh-client", "iptables", "nftables", "fuse3", "e2fsprogs",
}

// powerCommands gives a system without an init the commands that come with one. The modules' drive has the BusyBox.
const powerCommands = `printf '%s\n' '#!/bin/sh' 'exec "/lib/modules/$(uname -r)/busybox" "${0##*/}" -f "$@"' >/usr/sbin/halt
chmod 755 /usr/sbin/halt && ln -s halt /usr/sbin/poweroff && ln -s halt /usr/sbin/reboot`

var (
	slimSystem = system{suite: debian12, packages: corePackages, commands: []string{powerCommands}}
	baseSystem = system{
		suite:    debian12,
		packages: slices.Concat(corePackages, []string{"build-essential", "pkg-config", "python3-dev", "nodejs", "npm", "yarnpkg", "gh", "gnupg"}),
		commands: []string{powerCommands, "ln -s /usr/bin/yarnpkg /usr/local/bin/yarn"},
	}
	interpreterSystem = system{
		suite:    debian12,
		packages: slices.Concat(corePackages, []string{"python3-ipykernel", "python3-jupyter-client", "python3-tornado", "python3-pandas", "python3-matplotlib", "nodejs"}),
		commands: []string{powerCommands},
	}
	dockerSystem = system{
		suite:    debian13,
		packages: slices.Concat(corePackages, []string{"systemd", "systemd-sysv", "dbus", "docker.io", "docker-cli", "docker-buildx", "docker-compose", "containerd"}),
		commands: []string{
			"useradd --create-home --shell /bin/bash --groups docker,systemd-journal user",
			// Each new sandbox would run these at once, when its clock jumps from the template's time to the present.
			"systemctl mask dpkg-db-backup.timer e2scrub_all.timer fstrim.timer",
			// On an emulated host, containerd can need minutes.
			`mkdir /etc/systemd/system/containerd.service.d && printf '[Service]\nTimeoutStartSec=infinity\n' >/etc/systemd/system/containerd.service.d/timeout.conf`,
		},
	}
)

// FetchBase builds the base template's root filesystem from Debian's packages into dir, unless it is there.
// A slim one has no compilers and no Node.
func (d Debian) FetchBase(ctx context.Context, dir string, slim bool) error {
	if slim {
		return d.fetchSystem(ctx, filepath.Join(dir, BaseFile), slimSystem)
	}
	return d.fetchSystem(ctx, filepath.Join(dir, BaseFile), baseSystem)
}

// FetchInterpreter does the same for the code interpreter.
func (d Debian) FetchInterpreter(ctx context.Context, dir string) error {
	return d.fetchSystem(ctx, filepath.Join(dir, InterpreterFile), interpreterSystem)
}

// FetchDocker does the same for the template docker.
func (d Debian) FetchDocker(ctx context.Context, dir string) error {
	return d.fetchSystem(ctx, filepath.Join(dir, DockerFile), dockerSystem)
}

func (d Debian) fetchSystem(ctx context.Context, path string, s system) error {
	return fetchOnce(path, func(scratch string) (string, error) {
		sources, err := d.sources(s.suite)
		if err != nil {
			return "", err
		}
		// A sandbox is its user's own machine, in which a plain pip install should work.
		script := strings.Join(append([]string{"rm -f /usr/lib/python3*/EXTERNALLY-MANAGED"}, s.commands...), "\n")
		tar := filepath.Join(scratch, "system.tar")
		cmd := exec.CommandContext(ctx, "mmdebstrap", append([]string{
			"--variant=apt", "--architectures=amd64", "--include=" + strings.Join(s.packages, ","),
			`--customize-hook=chroot "$1" sh -ec "$AGENTENV_SCRIPT"`,
			s.suite, tar,
		}, sources...)...)
		cmd.Env = append(d.Proxy.environ(), "AGENTENV_SCRIPT="+script)
		_, err = output(cmd, "mmdebstrap")
		return tar, err
	})
}
