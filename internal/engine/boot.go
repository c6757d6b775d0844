package engine

import (
	"context"
	"errors"
	"syscall"
	"time"

	"agentenv/internal/guest"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// Boot starts a kernel in an empty VM, which takes seconds, and returns once its agent has answered.
func (e *Engine) Boot(ctx context.Context, description string, platform snapshots.Platform, kernel vmunit.Kernel) (*VM, error) {
	identity, err := e.Identity(ctx)
	if err != nil {
		return nil, err
	}
	platform.VMM, platform.VMMVersion = identity.VMM, identity.Version
	platform.CPU, platform.CPUFeatures, platform.CPUTemplate = identity.CPU, uint64(identity.Features), identity.Template
	kernel.Params = kernelParams()
	attachment := snapshots.Attachment{Platform: platform, WriteOpens: identity.Emulated}
	return e.start(ctx, description, sizeOf(platform), attachment, func(ctx context.Context, vm *VM, _ snapshots.Attached) error {
		if err := vm.slot.Boot(ctx, sizeOf(platform), kernel); err != nil {
			return vm.slot.Explain(err)
		}
		return vm.Call(ctx, awaitAgent)
	})
}

func kernelParams() []string {
	return []string{
		"console=ttyS0", "quiet", "panic=-1",
		// Watchdogs would wake an idle guest, and report a stall after every pause.
		"nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1",
		guest.ParamAddress + "=" + network.Guest.String(),
		guest.ParamGateway + "=" + network.Gateway.String(),
		guest.ParamGatewayMAC + "=" + network.GatewayMAC,
		guest.ParamResolvers + "=" + network.Resolvers[0].String() + "," + network.Resolvers[1].String(),
	}
}

// awaitAgent retries, because the guest's network is up a moment before its agent listens.
func awaitAgent(ctx context.Context, agent *guest.Client) error {
	for {
		if err := agent.Wake(ctx, guest.Wake{}); !errors.Is(err, syscall.ECONNREFUSED) {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}
