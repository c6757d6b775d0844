package cli

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
)

func cacheCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "cache", Short: "Show the image cache's use, hit rate and pins", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		u, err := get[imagecache.Usage](cmd.Context(), a.admin(), httpapi.AdminCache)
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(u)
		}
		return printUsage(u)
	}
	cmd.AddCommand(pinCommand(a), clearCommand(a), &cobra.Command{
		Use: "unpin NAME", Short: "Let a pinned image be evicted again", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.admin().do(cmd.Context(), http.MethodDelete, httpapi.AdminPins+"?name="+url.QueryEscape(args[0]), nil)
		},
	})
	return cmd
}

func printUsage(u imagecache.Usage) error {
	fmt.Printf("Used:      %s of %s (data %s, indexes %s, automatic templates %s)\n", humanBytes(u.Bytes), humanBytes(u.MaxBytes),
		humanBytes(u.Bytes-u.IndexBytes-u.TemplateBytes), humanBytes(u.IndexBytes), humanBytes(u.TemplateBytes))
	fmt.Printf("Imported:  %s, which is never evicted and does not count\n", humanBytes(u.LocalBytes))
	fmt.Printf("Hit rate:  %.1f%% of %d reads since the image service started\n", 100*float64(u.Hits)/float64(max(1, u.Hits+u.Misses)), u.Hits+u.Misses)
	fmt.Printf("Fetched:   %s, with %d files evicted\n", humanBytes(u.FetchedBytes), u.Evictions)
	if len(u.Pins) == 0 {
		return nil
	}
	fmt.Println()
	return printTable(os.Stdout, "PIN,SIZE,IMAGE", u.Pins, func(p imagecache.Pin) []any { return []any{p.Name, humanBytes(p.Bytes), p.Origin} })
}

func pinCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "pin NAME", Short: "Fetch all of an image and keep it, so that it needs no registry", Args: cobra.ExactArgs(1),
		Long: "Fetch all of an image and keep it until it is unpinned.\nNAME is a reference that starts with its registry, or a template or sandbox whose image is meant.",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			target := imagecache.Remote{Reference: args[0]}
			if imagecache.NamesRegistry(args[0]) {
				if target, err = imagecache.NewRemote(cmd.Context(), args[0]); err != nil {
					return err
				}
				target.Refresh = false // what creates get now is what is meant
			}
			return step("Pinning "+args[0], func() error { return a.admin().do(cmd.Context(), http.MethodPost, httpapi.AdminPins, target) })
		},
	}
}

func clearCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "clear", Short: "Evict all data that is not pinned, and the idle automatic templates", Args: cobra.NoArgs}
	indexes := cmd.Flags().Bool("indexes", false, "also forget the images that nothing uses, whose layers then have to be streamed again")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return a.admin().do(cmd.Context(), http.MethodDelete, httpapi.AdminCache+"?indexes="+strconv.FormatBool(*indexes), nil)
	}
	return cmd
}
