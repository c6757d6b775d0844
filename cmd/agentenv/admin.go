package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
)

const sdkConnections = 20000

func (a *app) envCommand() *cobra.Command {
	return &cobra.Command{
		Use: "env", Short: "Make an API key and print the variables for the E2B SDKs", Args: cobra.NoArgs,
		Example: `  eval "$(sudo agentenv env)"`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := get[httpapi.Status](cmd.Context(), a.admin(), httpapi.AdminStatus)
			if err != nil {
				return err
			}
			host, port, err := net.SplitHostPort(status.Listen)
			if err != nil {
				return errors.New("the running server has no TCP address; start one with agentenv serve")
			}
			if net.ParseIP(host).IsUnspecified() {
				host = "127.0.0.1"
			}
			key, err := post[httpapi.NewKey](cmd.Context(), a.admin(), httpapi.AdminKeys, nil)
			if err != nil {
				return err
			}
			base := "http://" + net.JoinHostPort(host, port)
			// Without a domain the SDKs would build sandboxes' host names under E2B's.
			fmt.Printf("export E2B_API_KEY=%s\nexport E2B_API_URL=%s\nexport E2B_SANDBOX_URL=%[2]s\nexport E2B_DOMAIN=localhost:%s\n", key.Key, base, port)
			// Each open command holds a connection, and by default the SDKs have 200 for all sandboxes together.
			fmt.Printf("export E2B_MAX_CONNECTIONS=%d\nexport E2B_ENVD_RPC_CONNECTIONS=%[1]d\n", sdkConnections)
			return nil
		},
	}
}

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "Print the running server's VMM, counts and store counters as JSON", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := get[httpapi.Status](cmd.Context(), a.admin(), httpapi.AdminStatus)
			if err != nil {
				return err
			}
			return printJSON(status)
		},
	}
}

func (a *app) gcCommand() *cobra.Command {
	return &cobra.Command{
		Use: "gc", Short: "Delete unused snapshots, layers and images now instead of in a moment", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.api().do(cmd.Context(), http.MethodPost, "/gc", nil)
		},
	}
}
