package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/daemon"
	"agentenv/internal/settings"
)

// This file has what the packaged units run, other than the services themselves.

const (
	generatorName = "generate-units"
	// generatorLink is the name under which systemd runs us as a generator.
	generatorLink = "agentenv-generator"
)

func generatorCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: generatorName + " DIR...", Short: "Write drop-ins for the settings listen and data_dir", Hidden: true, Args: cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			units, err := daemon.DropIns(&a.settings)
			for unit, text := range units {
				dir := filepath.Join(args[0], unit+".d")
				err = errors.Join(err, os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, "10-settings.conf"), []byte(text), 0o644))
			}
			return err
		},
	}
}

func dataDirCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "data-dir", Short: "Print the setting data_dir", Hidden: true, Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) { fmt.Println(filepath.Clean(a.settings.DataDir)) },
	}
}

func bootCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "at-boot", Short: "Start the API service if there are sandboxes, whose deadlines it enforces, or a bucket or a cluster to attend to", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			needed, err := daemon.NeededAtBoot(&a.settings)
			if !needed || err != nil {
				return err
			}
			return a.admin().do(cmd.Context(), http.MethodGet, httpapi.AdminAlive, nil)
		},
	}
}

func shutdownCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "at-shutdown", Short: "Pause the running sandboxes, before the store stops", Hidden: true, Args: cobra.NoArgs, PersistentPreRun: noSettings,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if a.settings, err = settings.Saved(settings.DefaultRunDir); errors.Is(err, fs.ErrNotExist) {
				return nil // no server has run
			} else if err != nil {
				return err
			}
			return daemon.PauseAtShutdown(cmd.Context(), &a.settings)
		},
	}
}

func restartStoreCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use: "restart-store", Short: "Move to the installed store, by pausing and resuming the running sandboxes", Args: cobra.NoArgs,
		Long: "Pause the running sandboxes, restart the store, and resume them. An upgrade leaves the old store running until this is done.\n" +
			"If a sandbox cannot be paused, the store is left as it is and the others are resumed.",
		RunE: func(cmd *cobra.Command, _ []string) error { return a.restartStore(cmd.Context()) },
	}
}

func systemctl(ctx context.Context, args ...string) error {
	if out, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(string(out)))
	}
	return nil
}

func (a *app) restartStore(ctx context.Context) error {
	if a.settings.Instance != "" || systemctl(ctx, "is-active", "--quiet", "agentenv.socket") != nil {
		return errors.New("restart-store is for a server that agentenv.socket starts; any other restarts its store when it stops with no sandbox running")
	}
	admin := a.admin()
	err := step("Pausing the running sandboxes", func() error { return admin.do(ctx, http.MethodPost, httpapi.AdminInterrupt, nil) })
	if err == nil {
		err = step("Restarting the store", func() error { return systemctl(ctx, "restart", "agentenv-store.service") })
	}
	// The new API service has tried already. Asking again brings the errors here.
	return errors.Join(err, step("Resuming the sandboxes", func() error {
		return a.admin().do(context.WithoutCancel(ctx), http.MethodDelete, httpapi.AdminInterrupt, nil)
	}))
}
