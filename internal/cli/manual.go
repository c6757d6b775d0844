package cli

import (
	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"agentenv/internal/daemon"
)

func manualCommand() *cobra.Command {
	return &cobra.Command{
		Use: "manual DIR", Short: "Write the man pages", Hidden: true, Args: cobra.ExactArgs(1), PersistentPreRun: noSettings,
		RunE: func(cmd *cobra.Command, args []string) error {
			return doc.GenManTree(cmd.Root(), &doc.GenManHeader{Section: "1", Source: "agentenv " + daemon.Version, Manual: "agentenv manual"}, args[0])
		},
	}
}
