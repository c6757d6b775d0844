package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/daemon"
	"agentenv/internal/setup"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

func describeVMM(v vmunit.Identity) string {
	if v.Emulated {
		return fmt.Sprintf("QEMU %s (%s)", v.Version, daemon.EmulationWarning)
	}
	return fmt.Sprintf("Firecracker %s with KVM", v.Version)
}

// report prints findings and remembers whether any was a failure.
type report struct{ failed bool }

func (r *report) check(fine string, err error) {
	if err != nil {
		r.failed = true
		fmt.Println("FAIL ", err)
	} else {
		fmt.Println("ok   ", fine)
	}
}

func (*report) note(text string) { fmt.Println("note ", text) }

func doctorCommand(a *app) *cobra.Command {
	var hostOnly bool
	cmd := &cobra.Command{
		Use: "doctor", Short: "Check this host and show which VMM and supervisor it gets", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r := new(report)
			for _, requirement := range slices.Concat(setup.ServerRequirements, setup.SetupRequirements) {
				if !hostOnly || !requirement.Package {
					r.check(requirement.Name, requirement.Check())
				}
			}
			if c, err := daemon.Choose(&a.settings); err != nil {
				r.check("", err)
			} else if !hostOnly {
				a.checkChoices(cmd.Context(), r, c)
				a.checkServer(cmd.Context(), r)
			} else if c.NoKVM != nil {
				r.note(fmt.Sprintf("no usable KVM, so %s: %v", daemon.EmulationWarning, c.NoKVM))
			}
			if r.failed {
				return exitCode(1)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&hostOnly, "host", false, "check only what no installation can provide")
	return cmd
}

func (a *app) checkChoices(ctx context.Context, r *report, c daemon.Choices) {
	_, err := os.Stat(c.Agent)
	if err != nil {
		err = fmt.Errorf("guest agent: %w; install it beside agentenv", err)
	}
	r.check("guest agent", err)
	identity, _, err := c.Driver.Probe(ctx)
	r.check("VMM: "+describeVMM(identity), err)
	if c.NoKVM != nil {
		r.note("no usable KVM: " + c.NoKVM.Error())
	}
	for _, note := range setup.Advice(os.DirFS("/"), identity) {
		r.note(note)
	}
	for _, finding := range network.CheckTables(a.settings.Limits.MaxRunning, a.settings.Network.MaxConnections) {
		r.note(finding.String())
	}
	supervisor, err := c.NewSupervisor(&a.settings)
	if err == nil {
		defer supervisor.Close()
	}
	r.check("supervisor: "+supervisor.Name(), err)
	r.check("firewall: no other is seen to drop the guests' packets", network.CheckFirewall(ctx, a.settings.Network.PassFirewall))
	if len(c.Resolvers) == 0 {
		r.note(daemon.NoDNSWarning)
	} else {
		r.check(fmt.Sprint("DNS for guests: ", c.Resolvers), nil)
	}
}

func (a *app) checkServer(ctx context.Context, r *report) {
	status, err := get[httpapi.Status](ctx, a.admin(), httpapi.AdminStatus)
	switch {
	case errors.Is(err, errNoServer):
		r.note(errNoServer.Error())
	case err == nil && !status.SetUp:
		r.check("", errors.New("server: it has no guest kernel; run agentenv setup"))
	default:
		r.check(fmt.Sprintf("server: on %s, with %d running and %d paused sandboxes", status.Listen, status.Running, status.Paused), err)
	}
	if status.StoreRelease != status.Release {
		r.note(fmt.Sprintf("the store is still of release %s; agentenv restart-store moves to %s", status.StoreRelease, status.Release))
	}
}
