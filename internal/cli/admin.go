package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/certs"
	"agentenv/internal/daemon"
)

const sdkConnections = 20000

// reachable says where clients find a server. domain has a port unless that is 443, and is empty without TLS.
type reachable struct{ address, port, domain string }

func publicAddress(ctx context.Context, admin *client) (at reachable, err error) {
	status, err := get[httpapi.Status](ctx, admin, httpapi.AdminStatus)
	if err != nil {
		return at, err
	}
	host, port, err := net.SplitHostPort(status.Listen)
	if err != nil {
		return at, errors.New("the running server has no TCP address; start one with agentenv serve")
	}
	if net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	if at = (reachable{address: net.JoinHostPort(host, port), port: port}); status.Domain != "" {
		at.domain = strings.TrimSuffix(status.Domain+":"+port, ":443")
	}
	return at, nil
}

func envCommand(a *app) *cobra.Command {
	var team string
	cmd := &cobra.Command{
		Use: "env", Short: "Make an API key and print the variables for the E2B SDKs", Args: cobra.NoArgs,
		Example: `  eval "$(sudo agentenv env)"`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			at, err := publicAddress(cmd.Context(), a.admin())
			if err != nil {
				return err
			}
			key, err := post[httpapi.NewKey](cmd.Context(), a.admin(), keysPath, auth.Key{Team: team, Role: auth.Member, Name: "agentenv env"})
			if err != nil {
				return err
			}
			fmt.Printf("export E2B_API_KEY=%s\n", key.Secret)
			if at.domain != "" {
				fmt.Printf("export E2B_DOMAIN=%s\n", at.domain)
			} else {
				// Without a domain the SDKs would build sandboxes' host names under E2B's.
				fmt.Printf("export E2B_API_URL=http://%s\nexport E2B_SANDBOX_URL=http://%[1]s\nexport E2B_VOLUME_API_URL=http://%[1]s\nexport E2B_DOMAIN=localhost:%s\n",
					at.address, at.port)
			}
			// Each open command holds a connection, and by default the SDKs have 200 for all sandboxes together.
			fmt.Printf("export E2B_MAX_CONNECTIONS=%d\nexport E2B_ENVD_RPC_CONNECTIONS=%[1]d\n", sdkConnections)
			return nil
		},
	}
	cmd.Flags().StringVar(&team, "team", auth.DefaultTeam, "the `team` of which the key is a member")
	return cmd
}

func caCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "ca", Short: "Print the certificate of the server's own CA, for clients to trust", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if t := a.settings.TLS; t.Domain == "" || t.CertFile != "" {
				return errors.New("the server has a CA of its own only with tls.domain, and without tls.cert_file")
			}
			// It is made when the server starts, which this call may be the first to cause.
			if err := a.admin().do(cmd.Context(), http.MethodGet, httpapi.AdminAlive, nil); err != nil {
				return err
			}
			pem, err := certs.LocalCA(a.settings.Data(daemon.TLSDir), a.settings.TLS.Domain)
			fmt.Print(string(pem))
			return err
		},
	}
}

func statusCommand(a *app) *cobra.Command {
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

func gcCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "gc", Short: "Delete unused snapshots, layers and images now instead of in a moment", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.api().do(cmd.Context(), http.MethodPost, "/gc", nil)
		},
	}
}
