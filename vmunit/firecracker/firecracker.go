// Package firecracker drives stock Firecracker. Version 1.16.1's API is the baseline.
package firecracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"agentenv/vmunit"
)

// Driver runs the Firecracker at a path.
type Driver struct {
	binary   string
	versions VersionDir
	// Template, if set before any use, applies to the guests that it boots.
	Template CPUTemplate
}

// NewDriver returns a driver for the Firecracker at binary. While that does not exist, it runs the newest in the folder of versions.
func NewDriver(binary string, versions VersionDir) *Driver {
	return &Driver{binary: binary, versions: versions}
}

const oldestMinor = 16

var versionLine = regexp.MustCompile(`Firecracker v(1\.(\d+)\.[\w.+-]+)`)

// Probe implements vmunit.Driver.
func (d *Driver) Probe(ctx context.Context) (vmunit.Identity, vmunit.Program, error) {
	binary := d.binary
	if _, err := os.Stat(binary); err != nil { // as after an upgrade, until setup has fetched the new release
		binary = cmp.Or(d.versions.newest(), binary)
	}
	identity, program, err := probe(ctx, binary)
	identity.Template = d.Template.hash()
	return identity, program, err
}

// FindVersion implements vmunit.Driver.
func (d *Driver) FindVersion(ctx context.Context, version string) (vmunit.Program, bool) {
	if d.versions == "" || strings.Contains(version, "/") {
		return vmunit.Program{}, false
	}
	identity, program, err := probe(ctx, d.versions.Binary(version))
	return program, err == nil && identity.Version == version
}

func probe(ctx context.Context, binary string) (identity vmunit.Identity, program vmunit.Program, err error) {
	out, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return identity, program, fmt.Errorf("cannot run Firecracker (%w): run agentenv setup", err)
	}
	match := versionLine.FindStringSubmatch(string(out))
	if match == nil {
		return identity, program, fmt.Errorf("%s is not Firecracker 1.x: it printed %.80q", binary, out)
	}
	minor, _ := strconv.Atoi(match[2])
	if minor < oldestMinor {
		return identity, program, fmt.Errorf("%s is Firecracker %s, and agentenv needs 1.%d or later", binary, match[1], oldestMinor)
	}
	dynamic, err := vmunit.IsDynamic(binary)
	if err != nil {
		return identity, program, err
	}
	cpuinfo, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return identity, program, err
	}
	features := vmunit.FeaturesOf(strings.Fields(cpuField(string(cpuinfo), "flags")))
	return vmunit.Identity{VMM: "firecracker", Version: match[1], CPU: cpuModel(string(cpuinfo)), Features: features}, vmunit.Program{
		Path: binary, Args: []string{"--api-sock", vmunit.SocketPath, "--level", "Error"},
		Devices: []string{"/dev/kvm", "/dev/net/tun", "/dev/urandom"}, Libraries: dynamic, OverheadMiB: 64,
	}, nil
}

// cpuField returns a field of the first processor in /proc/cpuinfo.
func cpuField(cpuinfo, name string) string {
	for line := range strings.Lines(cpuinfo) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func cpuModel(cpuinfo string) string {
	return fmt.Sprintf("%s family %s model %s", cpuField(cpuinfo, "vendor_id"), cpuField(cpuinfo, "cpu family"), cpuField(cpuinfo, "model"))
}

// CheckKVM says why this host cannot run Firecracker, or returns nil if it can.
func CheckKVM() error {
	cpuinfo, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return err
	}
	// Some hosts have a /dev/kvm without hardware support (PVM), on which a stock kernel does not boot.
	flags := strings.Fields(cpuField(string(cpuinfo), "flags"))
	if !slices.Contains(flags, "vmx") && !slices.Contains(flags, "svm") {
		return errors.New("the CPU shows neither vmx nor svm; turn on virtualization in the firmware, or nested virtualization for this VM")
	}
	kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("%w; load kvm_intel or kvm_amd, and in a container pass /dev/kvm in", err)
	}
	return kvm.Close()
}
