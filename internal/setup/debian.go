package setup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
)

const (
	debian12, debian13 = "bookworm", "trixie"
	keyring            = "/usr/share/keyrings/debian-archive-keyring.gpg"
	// kernelPackage depends on the newest 6.12. Debian 12's own 6.1 lacks VMGenID.
	kernelPackage = "linux-image-6.12-cloud-amd64"
)

// Debian is where Debian's packages come from. apt checks each against the archive's signatures.
type Debian struct {
	Mirror, SecurityMirror string
	Proxy                  Proxy
}

func (d Debian) sources(suite string) ([]string, error) {
	if _, err := os.Stat(keyring); err != nil {
		return nil, fmt.Errorf("%w; install the package debian-archive-keyring", err)
	}
	const line = "deb [arch=amd64 signed-by=" + keyring + "] %s %s main"
	return []string{fmt.Sprintf(line, d.Mirror, suite), fmt.Sprintf(line, d.SecurityMirror, suite+"-security")}, nil
}

// output runs a program and returns what it printed, or an error with the end of that.
func output(cmd *exec.Cmd, debianPackage string) (string, error) {
	// Unlike a kill, this lets mmdebstrap undo its mounts.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	out, err := cmd.CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		return "", fmt.Errorf("%s is missing; install the package %s", cmd.Args[0], debianPackage)
	}
	if err != nil {
		return "", fmt.Errorf("run %s: %w\n%s", cmd.Args[0], err, bytes.TrimSpace(out[max(0, len(out)-2000):]))
	}
	return string(out), nil
}

var kernelDependency = regexp.MustCompile(`Depends: (linux-image-\S+)`)

// FetchKernel downloads the guest kernel's package into dir, unless it is there.
func (d Debian) FetchKernel(ctx context.Context, dir string) error {
	return d.fetchPackage(ctx, filepath.Join(dir, KernelFile), func(apt aptTools) (string, error) {
		depends, err := apt("apt-cache", "depends", kernelPackage)
		if match := kernelDependency.FindStringSubmatch(depends); match != nil {
			return match[1], nil
		}
		return "", cmp.Or(err, fmt.Errorf("the mirrors have no %s", kernelPackage))
	})
}

// FetchShell downloads the package of the shell for images that have none into dir, unless it is there.
func (d Debian) FetchShell(ctx context.Context, dir string) error {
	return d.fetchPackage(ctx, filepath.Join(dir, ShellFile), func(aptTools) (string, error) { return "busybox-static", nil })
}

type aptTools func(tool string, args ...string) (string, error)

func (d Debian) fetchPackage(ctx context.Context, path string, choose func(aptTools) (string, error)) error {
	return fetchOnce(path, func(scratch string) (string, error) {
		apt, err := d.privateApt(ctx, scratch)
		if err != nil {
			return "", err
		}
		if _, err := apt("apt-get", "update", "--error-on=any"); err != nil {
			return "", err
		}
		name, err := choose(apt)
		if err != nil {
			return "", err
		}
		if _, err := apt("apt-get", "download", name); err != nil {
			return "", err
		}
		debs, _ := filepath.Glob(filepath.Join(scratch, "*.deb"))
		if len(debs) != 1 {
			return "", fmt.Errorf("apt did not download %s", name)
		}
		return debs[0], nil
	})
}

// privateApt returns a function that runs apt's tools on a state of their own in dir, whatever distribution the host has.
func (d Debian) privateApt(ctx context.Context, dir string) (aptTools, error) {
	sources, err := d.sources(debian12)
	if err != nil {
		return nil, err
	}
	// All of apt's paths are relative to Dir, which this file makes the working directory.
	const config = `Dir "./"; Dir::State::status "./status"; APT::Architecture "amd64"; APT::Architectures "amd64";
APT::Sandbox::User "root"; Acquire::Languages "none"; Acquire::Retries "3";
`
	var errs []error
	for _, sub := range []string{"etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists/partial", "var/cache/apt/archives/partial"} {
		errs = append(errs, os.MkdirAll(filepath.Join(dir, sub), 0o755))
	}
	for name, content := range map[string]string{"apt.conf": config, "status": "", "etc/apt/sources.list": strings.Join(sources, "\n") + "\n"} {
		errs = append(errs, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return func(tool string, args ...string) (string, error) {
		cmd := exec.CommandContext(ctx, tool, args...)
		cmd.Dir = dir
		cmd.Env = append(d.Proxy.environ(), "APT_CONFIG=apt.conf", "LC_ALL=C")
		return output(cmd, "apt")
	}, errors.Join(errs...)
}
