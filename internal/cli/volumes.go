package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/volumes"
)

// volumePath takes a name or an ID. The local socket lists all teams' volumes, and a name there means the operator's own.
func (c *client) volumePath(ctx context.Context, reference string) (string, error) {
	list, err := get[[]httpapi.Volume](ctx, c, "/volumes")
	if err != nil {
		return "", err
	}
	for _, v := range list {
		if v.VolumeID == reference || v.Name == reference && (c.key != "" || v.Team == auth.DefaultTeam) {
			return "/volumes/" + v.VolumeID, nil
		}
	}
	return "", volumes.NotFound(reference)
}

func parseMounts(texts []string) (mounts []httpapi.VolumeMount, err error) {
	for _, text := range texts {
		parts := strings.Split(text, ":")
		if len(parts) != 2 {
			return nil, fmt.Errorf("--volume takes NAME:PATH, without options, not %q", text)
		}
		mounts = append(mounts, httpapi.VolumeMount{Name: parts[0], Path: strings.TrimSuffix(parts[1], "/")})
	}
	return mounts, nil
}

func volumeCommand(a *app) *cobra.Command {
	var sizeMiB int
	create := &cobra.Command{Use: "create NAME", Short: "Make a volume and print its ID", Args: cobra.ExactArgs(1)}
	create.Flags().IntVar(&sizeMiB, "size-mib", 0, "the most that it can hold (default: the server's volumes.size_mib)")
	create.RunE = func(cmd *cobra.Command, args []string) error {
		v, err := post[httpapi.Volume](cmd.Context(), a.api(), "/volumes", map[string]any{"name": args[0], "sizeMB": sizeMiB})
		if err == nil {
			fmt.Println(v.VolumeID)
		}
		return err
	}
	resize := &cobra.Command{Use: "resize NAME --size-mib N", Short: "Change the most that a volume can hold", Args: cobra.ExactArgs(1)}
	resize.Flags().IntVar(&sizeMiB, "size-mib", 0, "the new size")
	_ = resize.MarkFlagRequired("size-mib") // it exists
	resize.RunE = func(cmd *cobra.Command, args []string) error {
		path, err := a.api().volumePath(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return a.api().do(cmd.Context(), http.MethodPatch, path, map[string]int{"sizeMB": sizeMiB})
	}
	ls := &cobra.Command{Use: "ls", Short: "List volumes", Args: cobra.NoArgs}
	form := addListFlags(ls)
	ls.RunE = func(cmd *cobra.Command, _ []string) error {
		list, err := get[[]httpapi.Volume](cmd.Context(), a.api(), "/volumes")
		if err != nil {
			return err
		}
		return printList(form, "ID,NAME,TEAM,USED,SIZE,NODE", list, func(v httpapi.Volume) []any {
			used := "?"
			if v.UsedBytes != nil {
				used = humanBytes(*v.UsedBytes)
			}
			return []any{v.VolumeID, v.Name, v.Team, used, humanBytes(int64(v.SizeMB) << 20), cmp.Or(v.Node, "-")}
		})
	}
	return parentCommand("volume", "Make, list, resize and delete volumes", create, ls, resize,
		a.eachCommand("rm", "Delete volumes with their files, by their names or IDs", func(c *client, ctx context.Context, reference string) error {
			path, err := c.volumePath(ctx, reference)
			if err != nil {
				return err
			}
			return c.do(ctx, http.MethodDelete, path, nil)
		}))
}
