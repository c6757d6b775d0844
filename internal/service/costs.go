package service

import (
	"context"

	"agentenv/internal/admission"
	"agentenv/internal/build"
	"agentenv/internal/collector"
	"agentenv/internal/sandbox"
)

// Cost is what one sandbox takes of its host, as the host measures it.
type Cost struct {
	// MemoryBytes is the RAM that its VM shares with no other, and SwappedBytes is more of that in swap.
	MemoryBytes  int64 `json:"memoryBytes"`
	SwappedBytes int64 `json:"swappedBytes"`
	// UnitBytes is the RAM that its systemd unit is charged for, which adds page tables and files that the kernel can drop.
	UnitBytes int64 `json:"unitBytes,omitempty"`
	// CPUSeconds counts from its last start or resume.
	CPUSeconds float64 `json:"cpuSeconds"`
	Asleep     bool    `json:"asleep"`
	// StoredBytes is the disk space that killing it would free.
	StoredBytes int64 `json:"storedBytes"`
}

// Costs measures the sandboxes of this host.
type Costs struct {
	Registry *sandbox.Registry
	Monitor  *admission.Monitor
	Holds    *collector.Holds
	Store    build.Measurer
}

// OfVM leaves out the unit's memory and the disk space, which take longer to read. It is zero unless the sandbox is running.
func (c *Costs) OfVM(id string) Cost {
	guest := c.Registry.Guest(id)
	if guest == nil {
		return Cost{}
	}
	vm := guest.Cost()
	return Cost{MemoryBytes: vm.PrivateBytes, SwappedBytes: vm.SwappedBytes, CPUSeconds: vm.CPU.Seconds(), Asleep: c.Monitor.Asleep(guest)}
}

// Of returns the cost of a running or paused sandbox.
func (c *Costs) Of(ctx context.Context, id string) (Cost, error) {
	s, err := c.Registry.Get(id)
	if err != nil {
		return Cost{}, err
	}
	var own []string
	if s.Slot != "" {
		own = append(own, s.Slot)
	}
	for _, snapshot := range append(s.Snapshots(), s.Start) {
		if c.Holds.Count(snapshot) == 1 { // one that a template names too would stay
			own = append(own, snapshot)
		}
	}
	cost := c.OfVM(id)
	if guest := c.Registry.Guest(id); guest != nil {
		cost.UnitBytes = guest.Cost().UnitBytes()
	}
	shares, err := c.Store.Shares(ctx, own)
	for _, share := range shares {
		cost.StoredBytes += share.Alone + share.Unsealed
	}
	return cost, err
}
