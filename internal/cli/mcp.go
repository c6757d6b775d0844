package cli

import (
	"context"
	"io"
	"maps"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/daemon"
	"agentenv/internal/guest/envd"
	"agentenv/internal/mcpserver"
	"agentenv/internal/templates"
)

func mcpCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "mcp", Short: "Offer sandboxes to an agent, as an MCP server on standard input and output", Args: cobra.NoArgs,
		Long: "Offer sandboxes to an agent, as an MCP server on standard input and output.\n" +
			"The agent reaches only the sandboxes and checkpoints that it makes, and those are deleted when its client leaves.",
	}
	o := mcpserver.Options{Version: daemon.Version}
	cmd.Flags().StringVar(&o.Template, "template", templates.Base, "the `template` or image of a sandbox for which the agent names none")
	cmd.Flags().BoolVar(&o.All, "all", false, "let the agent use, roll back and kill every sandbox and snapshot that the key can")
	cmd.Flags().StringVar(&o.Keep, "keep", "", "keep the agent's sandboxes and checkpoints for the next server with this `name`")
	cmd.Flags().DurationVar(&o.Idle, "idle", 15*time.Minute, "how long an unused sandbox runs before it is paused")
	cmd.Flags().IntVar(&o.MaxOutput, "max-output", 32<<10, "the most `bytes` of output, files or patches in one result")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// These two would end the program before it has cleaned up. SIGPIPE comes with a write to a client that has died.
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP)
		defer stop()
		signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
		// A line over the SDK's limit would end the connection, and so the sandboxes, where the tool can refuse it instead.
		return mcpserver.Serve(ctx, mcpBackend{a.api()}, &mcp.StdioTransport{MaxLineLength: -1}, o)
	}
	return cmd
}

// mcpBackend lends a client, of the API or of a guest, to the MCP server.
type mcpBackend struct{ client *client }

func (b mcpBackend) Call(ctx context.Context, method, path string, in, out any) (http.Header, error) {
	return b.client.call(ctx, method, path, in, out)
}

func (b mcpBackend) Guest(s httpapi.Connection, header http.Header) mcpserver.Guest {
	guest := b.client.inside(s.SandboxID, s.EnvdAccessToken)
	maps.Copy(guest.header, header)
	return mcpBackend{guest}
}

func (b mcpBackend) Send(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	return b.client.send(ctx, method, path, body)
}

func (b mcpBackend) Processes() *envd.Client { return b.client.processes() }
