package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/sandbox"
)

func lsCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List running and paused sandboxes, newest first", Args: cobra.NoArgs}
	form := addListFlags(cmd)
	withLost := cmd.Flags().BoolP("all", "a", false, "also the lost ones, with the reason and what they can be rolled back to")
	tree := cmd.Flags().Bool("tree", false, "show forks below their sources")
	chosen := addFilterFlag(cmd)
	shown := cmd.Flags().StringSliceP("show-label", "L", nil, "add a column for this `key` of the metadata")
	cmd.MarkFlagsMutuallyExclusive("json", "quiet", "tree")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		states, titles := "running,paused", "ID,STATE,TEMPLATE,CPUS,MEMORY,STARTED,ENDS"
		if *withLost {
			states, titles = states+",lost", titles+",SAVED,REASON"
		}
		all, err := chosen.list(cmd.Context(), a.api(), states)
		if err != nil {
			return err
		}
		inCluster := slices.ContainsFunc(all, func(s httpapi.Listed) bool { return s.Node != "" })
		if inCluster {
			titles = strings.Replace(titles, "ENDS", "ENDS,NODE,UPLOADED", 1)
		}
		for _, key := range *shown {
			titles += "," + plain(strings.ToUpper(key))
		}
		if *tree {
			all = asTree(all)
		}
		return printList(form, titles, all, func(s httpapi.Listed) []any {
			if s.State == "" {
				return []any{s.SandboxID, "gone", "-", "-", "-", "-", "-"}
			}
			ends := "-"
			if s.State != sandbox.Paused {
				ends = localTime(s.EndAt)
			}
			row := []any{s.SandboxID, s.State, cmp.Or(s.Alias, s.TemplateID), s.CPUCount, humanBytes(s.MemoryMB << 20), localTime(s.StartedAt), ends}
			if inCluster {
				row = append(row, cmp.Or(s.Node, "-"), map[bool]string{true: "yes", false: "no"}[s.Uploaded != nil && *s.Uploaded])
			}
			if saved := "-"; *withLost {
				if !s.SavedAt.IsZero() {
					saved = localTime(s.SavedAt)
				}
				row = append(row, saved, s.Reason)
			}
			for _, key := range *shown {
				row = append(row, cmp.Or(s.Metadata[key], "-"))
			}
			return row
		})
	}
	return cmd
}

// asTree puts each fork after its source, with the branches drawn before its ID. A source that is gone gets a row without a state.
func asTree(all []httpapi.Listed) (rows []httpapi.Listed) {
	known, children := map[string]bool{"": true}, map[string][]httpapi.Listed{}
	for _, s := range all {
		known[s.SandboxID] = true
	}
	for _, s := range slices.Backward(all) {
		if !known[s.ParentID] {
			var gone httpapi.Listed
			gone.SandboxID, known[s.ParentID] = s.ParentID, true
			children[""] = append(children[""], gone)
		}
		children[s.ParentID] = append(children[s.ParentID], s)
	}
	var add func(parent, indent string)
	add = func(parent, indent string) {
		for i, s := range children[parent] {
			id, branch, below := s.SandboxID, "├─ ", "│  "
			if parent == "" {
				branch, below = "", ""
			} else if i == len(children[parent])-1 {
				branch, below = "└─ ", "   "
			}
			s.SandboxID = indent + branch + id
			rows = append(rows, s)
			add(id, indent+below)
		}
	}
	add("", "")
	return rows
}
