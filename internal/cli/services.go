package cli

import (
	"context"

	"github.com/spf13/cobra"

	"agentenv/internal/daemon"
	"agentenv/internal/settings"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/qemu"
)

func serveCommand(a *app) *cobra.Command {
	var options daemon.ServeOptions
	cmd := &cobra.Command{
		Use: "serve", Short: "Run the API server", Args: cobra.NoArgs, PersistentPreRun: noSettings,
		Long: "Run the API server, on the sockets that systemd passes or else on --listen.\n" +
			"When it is told to stop, it leaves sandboxes running under systemd, and pauses them where there is no systemd.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			load := func() (*settings.Settings, error) { return &a.settings, a.loadSettings(cmd, nil) }
			return daemon.Serve(cmd.Context(), load, options)
		},
	}
	cmd.Flags().StringVar(&options.Listen, "listen", "", "`address` and port to listen on, in place of the setting")
	cmd.Flags().BoolVar(&options.InsecureHTTP, "insecure-http", false, "allow plain HTTP on an address other than loopback")
	return cmd
}

// helperCommand is a command that the server starts. It is told its folders, so it cannot disagree with the server about them.
func helperCommand(use, short string, run func(context.Context, *settings.Settings) error) *cobra.Command {
	return &cobra.Command{
		Use: use + " DATA_DIR RUN_DIR", Short: short, Hidden: true, Args: cobra.ExactArgs(2), PersistentPreRun: noSettings,
		RunE: func(cmd *cobra.Command, args []string) error {
			return run(cmd.Context(), &settings.Settings{DataDir: args[0], RunDir: args[1]})
		},
	}
}

func noSettings(*cobra.Command, []string) {}

func storeCommand() *cobra.Command {
	return helperCommand(daemon.StoreRole, "Serve the memory and disks of all VMs", daemon.RunStore)
}

func imagesCommand() *cobra.Command {
	return helperCommand(daemon.ImagesRole, "Pull and serve images", daemon.RunImages)
}

func volumeServiceCommand() *cobra.Command {
	return helperCommand(daemon.VolumesRole, "Serve the files of volumes", daemon.RunVolumes)
}

func egressCommand() *cobra.Command {
	return helperCommand(daemon.EgressRole, "Add the headers of rules to sandboxes' requests", daemon.RunEgress)
}

func unmountCommand() *cobra.Command {
	return &cobra.Command{
		Use: daemon.UnmountCommand + " RUN_DIR", Short: "Remove the mounts of a store that has ended", Hidden: true, Args: cobra.ExactArgs(1),
		PersistentPreRun: noSettings, Run: func(_ *cobra.Command, args []string) { snapshots.Unmount(args[0]) },
	}
}

func slotCommand(use, short string, become func() error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Hidden: true, Args: cobra.NoArgs, PersistentPreRun: noSettings,
		RunE: func(*cobra.Command, []string) error { return become() },
	}
}

func jailCommand() *cobra.Command {
	return slotCommand(daemon.JailCommand, "Confine a slot and become its VMM", vmunit.Jail)
}

func qemuCommand() *cobra.Command {
	return slotCommand(daemon.QEMUCommand, "Wait in a slot, then become QEMU", qemu.Launch)
}
