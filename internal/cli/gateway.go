package cli

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"agentenv/internal/daemon"
	"agentenv/internal/mcpgateway"
)

// gatewayCommand is the whole program when that is called mcp-gateway, as it is in the template of that name.
func gatewayCommand() *cobra.Command {
	gateway := mcpgateway.New(daemon.Version)
	root := &cobra.Command{
		Use: mcpgateway.Name + " --config JSON", Short: "Start MCP servers, and offer them as one on port 50005", Version: daemon.Version,
		Long:         "Start MCP servers, and offer them as one at :50005/mcp to clients that have the token in GATEWAY_ACCESS_TOKEN. It needs root.",
		SilenceUsage: true, SilenceErrors: true, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		// The usual message would quote a config that lacks its flag, with the credentials in it.
		Args: cobra.ArbitraryArgs,
	}
	config := root.Flags().String("config", "", "the servers, as a `JSON` object")
	root.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 || !cmd.Flags().Changed("config") {
			return errors.New("give --config JSON, or one of the commands pull and status")
		}
		return gateway.Launch(cmd.Context(), *config)
	}
	root.AddCommand(&cobra.Command{
		Use: "pull NAME...", Short: "Fetch servers ahead: names in the catalog, images, or github/OWNER/REPO", Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, names []string) error { return gateway.Pull(cmd.Context(), names) },
	}, &cobra.Command{
		Use: "status", Short: "Print the state of each server", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return gateway.Status(cmd.Context(), os.Stdout) },
	}, &cobra.Command{
		Use: "serve", Short: "Be the daemon", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return gateway.Serve(cmd.Context()) },
	})
	return root
}

// programCommand chooses the commands by the name that the program was called with.
func programCommand(name string) *cobra.Command {
	if name == mcpgateway.Name {
		return gatewayCommand()
	}
	return rootCommand(new(app))
}
