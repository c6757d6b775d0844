package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
	"agentenv/internal/ids"
	"agentenv/internal/sandbox"
	"agentenv/internal/tarcopy"
)

// nearness ranks how sure it is that an argument is a local path: 0 if it starts with a whole ID, and 3 if it cannot be ID:PATH.
func nearness(arg string) int {
	name, _, found := strings.Cut(arg, ":")
	switch {
	case !found || name == "" || strings.HasPrefix(name, ".") || strings.HasPrefix(name, "/"):
		return 3
	case !ids.Valid(name): // the name of a snapshot, or of a file
		return 2
	case len(name) != ids.Length:
		return 1
	}
	return 0
}

// splitRemote takes ID:PATH or SNAPSHOT:PATH apart. The name of a snapshot may have a colon too, before its tag.
func splitRemote(ctx context.Context, c *client, arg string) (source, string, error) {
	name, path, _ := strings.Cut(arg, ":")
	found, err := findSource(ctx, c, name)
	if tag, rest, tagged := strings.Cut(path, ":"); found.isTemplate && tagged && !strings.Contains(tag, "/") {
		found.name, path = name+":"+tag, rest
	}
	return found, path, err
}

// copyName is what a copy is called inside an existing folder. It is "." for a source that means a folder's content.
func copyName(source string) string {
	if name := filepath.Base(source); name != ".." && name != "/" && name != "~" {
		return name
	}
	return "."
}

func cpCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "cp SOURCE DESTINATION", Short: "Copy a file or folder into or out of a sandbox", Args: cobra.ExactArgs(2),
		Long: "Copy a file or folder into or out of a sandbox. One of the two is ID:PATH, where a relative path starts at the user's home.\n" +
			"A destination that is a folder, or ends in /, gets the copy inside it. Permissions, times and symbolic links are kept.\n" +
			"Devices, sockets, FIFOs and what /proc and /sys have are left out. The source may be a paused sandbox, which stays paused, or SNAPSHOT:PATH.",
		Example: "  agentenv cp ./project $ID:/home/user/\n  agentenv cp $ID:results.json .",
	}
	user := cmd.Flags().StringP("user", "u", "", "the sandbox's user whose home and files these are")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, api := cmd.Context(), a.api()
		switch from, to := nearness(args[0]), nearness(args[1]); {
		case from < to:
			return copyOut(ctx, api, args[0], args[1], *user)
		case to < from:
			return copyIn(ctx, api, args[0], args[1], *user)
		}
		return errors.New("exactly one of the two must be ID:PATH; write a local name that has a colon as ./NAME")
	}
	return cmd
}

func copyIn(ctx context.Context, api *client, source, remote, user string) error {
	to, destination, err := splitRemote(ctx, api, remote)
	if err != nil {
		return err
	} else if to.isTemplate {
		return fmt.Errorf("%s is not a sandbox, and only a sandbox can be copied into", to.name)
	}
	agent, err := api.enter(ctx, to.name)
	if err != nil {
		return err
	}
	size, err := tarcopy.Size(source)
	if err != nil {
		return err
	}
	r, w := io.Pipe()
	go func() { w.CloseWithError(tarcopy.Pack(w, source)) }()
	query := url.Values{"path": {destination}, "name": {copyName(source)}, "username": {user}}
	return agent.do(ctx, http.MethodPost, envd.Archive+"?"+query.Encode(), withBar(r, "Copying", size))
}

func copyOut(ctx context.Context, api *client, remote, destination, user string) error {
	from, source, err := splitRemote(ctx, api, remote)
	if err != nil {
		return err
	}
	route := from.path("/archive")
	if s, _ := get[httpapi.Detail](ctx, api, sandboxPath(from.name, "")); s.State == sandbox.Running { // its own agent also has what is not on its disk
		api, route = api.inside(s.SandboxID, s.EnvdAccessToken), envd.Archive
	}
	resp, err := api.send(ctx, http.MethodGet, route+"?"+url.Values{"path": {source}, "username": {user}}.Encode(), nil) //nolint:bodyclose // through the bar
	if err != nil {
		return err
	}
	size, _ := strconv.ParseInt(resp.Header.Get(envd.ArchiveSizeHeader), 10, 64)
	body := withBar(resp.Body, "Copying", max(size, 0))
	defer body.Close()
	if envd.NamesFolder(destination) {
		if err := os.MkdirAll(destination, 0o777); err != nil {
			return err
		}
	}
	return tarcopy.Target{Path: destination, Name: copyName(source), UID: -1, GID: -1}.Unpack(body)
}
