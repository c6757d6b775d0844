package cli

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"
)

// pairs reads the values of a flag that are NAME=VALUE.
func pairs(flag string, texts []string) (map[string]string, error) {
	all := map[string]string{}
	for _, text := range texts {
		name, value, ok := strings.Cut(text, "=")
		if !ok || name == "" {
			return nil, fmt.Errorf("%s takes NAME=VALUE, not %q", flag, text)
		}
		all[name] = value
	}
	return all, nil
}

// addLabelFlag returns what reads the flag.
func addLabelFlag(cmd *cobra.Command) func() (map[string]string, error) {
	texts := cmd.Flags().StringArrayP("label", "l", nil, "set a key of the metadata, as `KEY=VALUE`")
	return func() (map[string]string, error) { return pairs("--label", *texts) }
}

func labelCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "label ID KEY=VALUE... KEY-...", Short: "Set or remove keys of a sandbox's metadata", Args: cobra.MinimumNArgs(2),
		Long:    "Set keys of a sandbox's metadata, or with KEY- remove them. The others stay, and a paused sandbox stays paused.",
		Example: "  agentenv label $ID reward=0.75 pending-",
		RunE: func(cmd *cobra.Command, args []string) error {
			changes := map[string]*string{}
			for _, arg := range args[1:] {
				if key, value, sets := strings.Cut(arg, "="); sets && key != "" {
					changes[key] = &value
				} else if key, removes := strings.CutSuffix(arg, "-"); removes && !sets && key != "" {
					changes[key] = nil
				} else {
					return fmt.Errorf("a label is KEY=VALUE, or KEY- to remove it, not %q", arg)
				}
			}
			return a.api().do(cmd.Context(), http.MethodPatch, sandboxPath(args[0], "/metadata"), changes)
		},
	}
}
