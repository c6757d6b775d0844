package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"agentenv/internal/settings"
	"agentenv/internal/setup"
	"agentenv/vmunit"
	"agentenv/vmunit/firecracker"
	"agentenv/vmunit/network"
	"agentenv/vmunit/qemu"
)

// Choices is what the settings and the host together decide.
type Choices struct {
	// Self and Agent are the paths of agentenv and agentenv-guest.
	Self, Agent string
	Driver      vmunit.Driver
	// Firecracker is its path, or empty if QEMU is chosen. NoKVM then says why, unless the settings ask for QEMU.
	Firecracker string
	NoKVM       error
	Systemd     bool
	Resolvers   []netip.Addr
}

// VersionDir returns the folder that keeps the versions of Firecracker.
func VersionDir(s *settings.Settings) firecracker.VersionDir {
	return firecracker.VersionDir(s.Data("firecracker"))
}

func firecrackerDriver(s *settings.Settings, binary string) (d *firecracker.Driver, err error) {
	d = firecracker.NewDriver(binary, VersionDir(s))
	if d.Template, err = firecracker.ReadCPUTemplate(s.Firecracker.CPUTemplate); err != nil {
		err = fmt.Errorf("read firecracker.cpu_template: %w", err)
	}
	return d, err
}

// Choose picks the VMM, the supervisor and the name servers.
func Choose(s *settings.Settings) (c Choices, err error) {
	if c.Self, err = os.Executable(); err != nil {
		return c, err
	}
	c.Agent = filepath.Join(filepath.Dir(c.Self), "agentenv-guest")
	if s.VMM != "qemu" {
		c.NoKVM = firecracker.CheckKVM()
	}
	switch {
	case s.VMM == "firecracker" && c.NoKVM != nil:
		return c, fmt.Errorf("the settings ask for Firecracker, which needs KVM: %w", c.NoKVM)
	case s.VMM == "qemu" || c.NoKVM != nil:
		c.Driver = qemu.NewDriver(c.Self, QEMUCommand)
	default:
		c.Firecracker = cmp.Or(s.Firecracker.Binary, setup.Firecracker.Binary(VersionDir(s)))
		if c.Driver, err = firecrackerDriver(s, c.Firecracker); err != nil {
			return c, err
		}
	}
	if c.Firecracker == "" && s.Firecracker.CPUTemplate != "" {
		return c, errors.New("firecracker.cpu_template is set, and this host would run QEMU")
	}
	c.Systemd = s.Supervisor == "systemd" || s.Supervisor == "auto" && vmunit.SystemdRunning()
	if c.Resolvers = s.Network.DNS; c.Resolvers == nil {
		c.Resolvers = network.HostResolvers()
	}
	return c, nil
}

// NewSupervisor returns the chosen supervisor, which the caller must close.
func (c Choices) NewSupervisor(s *settings.Settings) (vmunit.Supervisor, error) {
	if c.Systemd {
		return vmunit.NewSystemd(s.ServiceName(StoreRole))
	}
	return vmunit.NewPlain(c.Self, JailCommand), nil
}

// The warnings that both the server and agentenv doctor give.
const (
	EmulationWarning = "guests run in software emulation, which is slow and is not a security boundary"
	NoDNSWarning     = "the host has no name server that guests can reach, so they cannot resolve names; set network.dns"
)
