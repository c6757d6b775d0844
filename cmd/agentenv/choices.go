package main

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

// choices is what the settings and the host together decide.
type choices struct {
	self, agent string // our two programs
	driver      vmunit.Driver
	// firecracker is its path, or empty if QEMU is chosen. noKVM then says why, unless the settings ask for QEMU.
	firecracker string
	noKVM       error
	systemd     bool
	resolvers   []netip.Addr
}

func shelf(s *settings.Settings) firecracker.Shelf { return firecracker.Shelf(s.Data("firecracker")) }

func firecrackerDriver(s *settings.Settings, binary string) (d *firecracker.Driver, err error) {
	d = firecracker.NewDriver(binary, shelf(s))
	if d.Template, err = firecracker.ReadCPUTemplate(s.Firecracker.CPUTemplate); err != nil {
		err = fmt.Errorf("read firecracker.cpu_template: %w", err)
	}
	return d, err
}

func choose(s *settings.Settings) (c choices, err error) {
	if c.self, err = os.Executable(); err != nil {
		return c, err
	}
	c.agent = filepath.Join(filepath.Dir(c.self), "agentenv-guest")
	if s.VMM != "qemu" {
		c.noKVM = firecracker.CheckKVM()
	}
	switch {
	case s.VMM == "firecracker" && c.noKVM != nil:
		return c, fmt.Errorf("the settings ask for Firecracker, which needs KVM: %w", c.noKVM)
	case s.VMM == "qemu" || c.noKVM != nil:
		c.driver = qemu.NewDriver(c.self, qemuName)
	default:
		c.firecracker = cmp.Or(s.Firecracker.Binary, setup.Firecracker.Binary(shelf(s)))
		if c.driver, err = firecrackerDriver(s, c.firecracker); err != nil {
			return c, err
		}
	}
	if c.firecracker == "" && s.Firecracker.CPUTemplate != "" {
		return c, errors.New("firecracker.cpu_template is set, and this host would run QEMU")
	}
	c.systemd = s.Supervisor == "systemd" || s.Supervisor == "auto" && vmunit.SystemdRunning()
	if c.resolvers = s.Network.DNS; c.resolvers == nil {
		c.resolvers = network.HostResolvers()
	}
	return c, nil
}

func (c choices) supervisor(s *settings.Settings) (vmunit.Supervisor, error) {
	if c.systemd {
		return vmunit.NewSystemd(s.ServiceName(storeRole))
	}
	return vmunit.NewPlain(c.self, jailName), nil
}

const (
	emulationWarning = "guests run in software emulation, which is slow and is not a security boundary"
	noDNSWarning     = "the host has no name server that guests can reach, so they cannot resolve names; set network.dns"
)
