package cli

import (
	"fmt"
	"net/http"
	"net/url"

	"agentenv/internal/cluster/membership"

	"github.com/spf13/cobra"
)

func nodesCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "nodes", Short: "List the nodes of the cluster, with their capacity", Args: cobra.NoArgs}
	form := addListFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		nodes, err := get[[]membership.Info](cmd.Context(), a.manager(cmd.Context()), "/nodes")
		if err != nil {
			return err
		}
		return printList(form, "ID,NAME,STATE,ADDRESS,RUNNING,PAUSED,CPUS,MEMORY,AVAILABLE,VMM", nodes, func(n membership.Info) []any {
			of := func(used, limit any, bounded bool) string {
				if !bounded {
					return fmt.Sprint(used)
				}
				return fmt.Sprint(used, " of ", limit)
			}
			used, limit := n.Running, n.Capacity
			return []any{
				n.ID, n.Name, n.State, n.Address, of(used.Sandboxes, limit.Sandboxes, limit.Sandboxes > 0), n.Paused, of(used.VCPUs, limit.VCPUs, limit.VCPUs > 0),
				of(humanBytes(used.MemoryMiB<<20), humanBytes(limit.MemoryMiB<<20), limit.MemoryMiB > 0), humanBytes(n.AvailableMiB << 20), n.VMM,
			}
		})
	}
	return cmd
}

func nodeCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "node", Short: "Take a node out of the cluster, or put it back"}
	for _, action := range []struct{ verb, short, method, path string }{
		{"drain", "Move a node's running sandboxes to others, upload the rest, and give it no new ones", http.MethodPost, "/drain"},
		{"undrain", "Give a drained node sandboxes again", http.MethodDelete, "/drain"},
		{"remove", "Give a lost node up for good, with all that it had not uploaded", http.MethodDelete, ""},
	} {
		cmd.AddCommand(&cobra.Command{
			Use: action.verb + " NAME", Short: action.short, Args: cobra.ExactArgs(1),
			RunE: func(cmd *cobra.Command, args []string) error {
				return a.manager(cmd.Context()).do(cmd.Context(), action.method, "/nodes/"+url.PathEscape(args[0])+action.path, nil)
			},
		})
	}
	return cmd
}
