package cli

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/internal/guest/envd"
	"agentenv/internal/ids"
	"agentenv/internal/tarcopy"
)

// splitRemote takes ID:PATH apart. The ID is empty for a local path.
func splitRemote(arg string) (id, path string) {
	if id, path, found := strings.Cut(arg, ":"); found && ids.Valid(id) {
		return id, path
	}
	return "", arg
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
			"Devices, sockets and FIFOs in a folder are left out.",
		Example: "  agentenv cp ./project $ID:/home/user/\n  agentenv cp $ID:results.json .",
	}
	user := cmd.Flags().StringP("user", "u", "", "the sandbox's user whose home and files these are")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		from, source := splitRemote(args[0])
		to, destination := splitRemote(args[1])
		if (from == "") == (to == "") {
			return errors.New("exactly one of the two must be ID:PATH; write a local name that has a colon as ./NAME")
		}
		agent, err := a.api().enter(cmd.Context(), from+to)
		if err != nil {
			return err
		}
		if from != "" {
			return agent.download(cmd.Context(), source, destination, *user)
		}
		return agent.upload(cmd.Context(), source, destination, *user)
	}
	return cmd
}

func (c *client) upload(ctx context.Context, source, destination, user string) error {
	size, err := tarcopy.Size(source)
	if err != nil {
		return err
	}
	r, w := io.Pipe()
	go func() { w.CloseWithError(tarcopy.Pack(w, source)) }()
	query := url.Values{"path": {destination}, "name": {copyName(source)}, "username": {user}}
	return c.do(ctx, http.MethodPost, envd.Archive+"?"+query.Encode(), withBar(r, "Copying", size))
}

func (c *client) download(ctx context.Context, source, destination, user string) error {
	resp, err := c.send(ctx, http.MethodGet, envd.Archive+"?"+url.Values{"path": {source}, "username": {user}}.Encode(), nil) //nolint:bodyclose // through the bar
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
