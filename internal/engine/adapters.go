package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strconv"
	"time"

	"agentenv/internal/byterange"
	"agentenv/internal/guest/memmap"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// Slots hands out VMMs. The product has one implementation, Pool; tests have another without real VMs.
type Slots interface {
	Probe(context.Context) (vmunit.Identity, error)
	Claim(ctx context.Context, size vmunit.Size, version string) (Slot, error)
	Refill(took time.Duration)
	// Find returns a slot that has not been released, or nil. Its VM may have ended.
	Find(name string) Slot
}

// Slot is one VMM with its network. vmunit.Slot documents the methods.
type Slot interface {
	vmunit.VMM
	Name() string
	Assign(ctx context.Context, description string, start func() error) error
	LoadPatched(context.Context, vmunit.Size, vmunit.Patch) (time.Duration, error)
	SetEgress(network.Egress) error
	Dial(ctx context.Context, port int) (net.Conn, error)
	ListenAtGateway(port int) (net.Listener, error)
	Resize(vmunit.Size)
	Cost() vmunit.Cost
	SetCPUWeight(ctx context.Context, weight int) error
	OpenMemory() (Memory, error)
	Drop(pages byterange.Set) error
	Sleep(context.Context) error
	PacketsRead() uint64
	Linger()
	Explain(error) error
	Life() context.Context
	Kill()
	KillBecause(reason string)
	Released() <-chan struct{}
}

// Memory is a guest's RAM. vmunit.Memory documents the methods.
type Memory interface {
	memmap.RAM
	All() byterange.Set
	Close()
}

// Store is the part of the store's client that an Engine uses. snapshots.Client documents the methods.
type Store interface {
	Inventory(context.Context) (snapshots.Inventory, error)
	Describe(ctx context.Context, snapshot string) (snapshots.Platform, error)
	DescribeSlot(ctx context.Context, slot string) (snapshots.Platform, error)
	Attach(context.Context, snapshots.Attachment) (snapshots.Attached, error)
	Warm(ctx context.Context, slot string, attached snapshots.Attached) error
	Prepare(context.Context, snapshots.Attachment) error
	Label(context.Context, snapshots.Attachment) error
	PatchPath(slot string) string
	DiskPath(slot string) string
	ConsoleLines(ctx context.Context, slot string) ([]snapshots.Line, error)
	AwaitHalts(context.Context) ([]string, error)
	BeginCapture(context.Context, snapshots.Begin) (full bool, err error)
	DiskParts(ctx context.Context, slot string) (byterange.Set, error)
	LeaveOut(context.Context, snapshots.Free) error
	Growth(context.Context, snapshots.Growth) (int64, error)
	CommitCapture(context.Context, snapshots.Commit) (snapshots.Captured, error)
	AbortCapture(ctx context.Context, slot string) error
	Sync(ctx context.Context, snapshot string) error
	CloseSlot(ctx context.Context, slot string) error
}

// Pool makes a pool of real VMMs into Slots.
type Pool struct{ *vmunit.Pool }

// Claim implements Slots.
func (p Pool) Claim(ctx context.Context, size vmunit.Size, version string) (Slot, error) {
	slot, err := p.Pool.Claim(ctx, size, version)
	if err != nil {
		return nil, err
	}
	return RealSlot{slot}, nil
}

// Find implements Slots.
func (p Pool) Find(name string) Slot {
	if slot := p.Pool.Find(name); slot != nil {
		return RealSlot{slot}
	}
	return nil
}

// RealSlot is the Slot that a Pool hands out.
type RealSlot struct{ *vmunit.Slot }

// Name implements Slot.
func (s RealSlot) Name() string { return s.Slot.Name }

// OpenMemory implements Slot.
func (s RealSlot) OpenMemory() (Memory, error) { return s.Slot.OpenMemory() }

// FormatDisk makes the filesystem of a new drive. It runs on the host, before the guest has had any say in the drive's content.
func FormatDisk(ctx context.Context, path string, sizeMiB int) error {
	out, err := exec.CommandContext(ctx, "mkfs.ext4", "-q", "-F", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0",
		"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", path, strconv.Itoa(sizeMiB)+"M").CombinedOutput()
	if errors.Is(err, exec.ErrNotFound) {
		return fmt.Errorf("%w: mkfs.ext4 is missing; install the package e2fsprogs", ErrUnavailable)
	}
	if err != nil {
		return fmt.Errorf("format the disk: %w: %s", err, bytes.TrimSpace(out))
	}
	return nil
}
