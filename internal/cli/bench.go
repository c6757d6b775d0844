package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/bench"
	"agentenv/internal/daemon"
	"agentenv/internal/templates"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

func benchCommand(a *app) *cobra.Command {
	config := bench.Config{Step: step}
	cmd := &cobra.Command{
		Use: "bench", Short: "Measure this host's server beside the bare VMM", Args: cobra.NoArgs,
		Long: "Time create, pause, resume, snapshot and fork through the API, split into our part, the VMM's, the guest's and fsync,\n" +
			"beside the same VMM and guest driven from flat files. Run it while nothing else uses the server.",
	}
	cmd.Flags().StringVar(&config.Template, "template", templates.Base, "the template to measure, which needs bash and dd")
	cmd.Flags().IntVarP(&config.Rounds, "rounds", "n", 20, "samples of each figure; the slow ones get a fifth as many")
	cmd.Flags().IntVar(&config.Many, "many", 32, "the size of the largest fork, and of a burst")
	cmd.Flags().IntVar(&config.Idle, "idle", 200, "the idle sandboxes of the measurement density, if the server has room")
	cmd.Flags().IntVar(&config.Slots, "slots", 1000, "its slots, if the host has the memory")
	only := cmd.Flags().StringSlice("only", nil, "measure only some of: "+strings.Join(bench.Names(true), ", "))
	all, asJSON := cmd.Flags().Bool("all", false, "also the long measurements"), cmd.Flags().Bool("json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("only", "all")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if config.Rounds < 1 || config.Many < 1 || config.Many > httpapi.MaxFork {
			return errors.New("--rounds must be at least 1, and --many from 1 to 256")
		}
		if config.Idle < 1 || config.Slots <= bench.FewSlots || config.Slots > network.MaxLinks {
			return fmt.Errorf("--idle must be at least 1, and --slots from %d to %d", bench.FewSlots+1, network.MaxLinks)
		}
		c, err := daemon.Choose(&a.settings)
		if err != nil {
			return err
		}
		admin, s := a.admin(), &a.settings
		if err := admin.do(cmd.Context(), "GET", "/health", nil); err != nil {
			return err
		}
		config.Call, config.HTTP, config.DataDir, config.RunDir = admin.call, admin.http, s.DataDir, s.RunDir
		config.Driver, config.Supervisor, config.Store = c.Driver, vmunit.NewPlain(c.Self, daemon.JailCommand), snapshots.NewClient(s.Socket(daemon.StoreRole), s.RunDir)
		if config.ServerSupervisor, err = c.NewSupervisor(s); err != nil {
			return err
		}
		defer config.ServerSupervisor.Close()
		for _, role := range []string{daemon.StoreRole, daemon.ImagesRole, daemon.VolumesRole, daemon.EgressRole} {
			pid, err := vmunit.ListenerPID(cmd.Context(), s.Socket(role))
			if err != nil {
				return err
			}
			config.Helpers = append(config.Helpers, pid)
		}
		config.Sleeps = s.Sandbox.SleepAfterSeconds > 0
		if *only == nil {
			*only = bench.Names(*all)
		}
		report, err := bench.Run(cmd.Context(), config, *only)
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(report)
		}
		return report.Print(os.Stdout)
	}
	return cmd
}
