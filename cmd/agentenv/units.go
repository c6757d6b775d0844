package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
)

// This file has what the packaged units run, other than the services themselves.

const (
	generatorName = "generate-units"
	// generatorLink is the name under which systemd runs us as a generator.
	generatorLink = "agentenv-generator"
	reloadAdvice  = "run systemctl daemon-reload, then systemctl restart agentenv.socket agentenv-store"
)

// notify tells systemd something, if it is listening.
func notify(state string) { _, _ = daemon.SdNotify(false, state) }

// extendTimeout gives a unit that is starting or stopping the time for one more sandbox, so that its limit grows with the work.
func extendTimeout() { notify(fmt.Sprint("EXTEND_TIMEOUT_USEC=", (10 * time.Minute).Microseconds())) }

// dropIns carries the settings that systemd has to know into the units.
func dropIns(s *settings.Settings) (map[string]string, error) {
	units := map[string]string{}
	if s.Has("listen") {
		address, err := net.ResolveTCPAddr("tcp", s.Listen)
		if err != nil {
			return nil, err
		}
		listen := address.String()
		if address.IP == nil {
			listen = strconv.Itoa(address.Port)
		}
		units["agentenv.socket"] = fmt.Sprintf("[Socket]\nFreeBind=yes\nListenStream=\nListenStream=%s\nListenStream=%s/%s.sock\n", listen, settings.DefaultRunDir, adminRole)
	}
	if s.Has("data_dir") {
		dir := strings.ReplaceAll(filepath.Clean(s.DataDir), "%", "%%")
		mounts := fmt.Sprintf("[Unit]\nRequiresMountsFor=\"%[1]s\"\n[Service]\nEnvironment=\"DATA_DIR=%[1]s\"\n", dir)
		units["agentenv-store.service"] = mounts // any path option would give it mounts of its own
		for _, unit := range []string{"agentenv", "agentenv-images", "agentenv-setup", "agentenv-boot"} {
			units[unit+".service"] = mounts + fmt.Sprintf("ReadWritePaths=\"-%s\"\n", dir)
		}
	}
	return units, nil
}

func (a *app) generatorCommand() *cobra.Command {
	return &cobra.Command{
		Use: generatorName + " DIR...", Short: "Write drop-ins for the settings listen and data_dir", Hidden: true, Args: cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			units, err := dropIns(&a.settings)
			for unit, text := range units {
				dir := filepath.Join(args[0], unit+".d")
				err = errors.Join(err, os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, "10-settings.conf"), []byte(text), 0o644))
			}
			return err
		},
	}
}

func (a *app) dataDirCommand() *cobra.Command {
	return &cobra.Command{
		Use: "data-dir", Short: "Print the setting data_dir", Hidden: true, Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) { fmt.Println(filepath.Clean(a.settings.DataDir)) },
	}
}

func (a *app) bootCommand() *cobra.Command {
	return &cobra.Command{
		Use: "at-boot", Short: "Start the API service if there are sandboxes, whose deadlines it enforces, or a bucket or a cluster to attend to", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			path := a.settings.Data(recordsFile)
			if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			db, err := records.Open(path)
			if errors.Is(err, records.ErrLocked) {
				return nil
			} else if err != nil {
				return err
			}
			needed, err := sandbox.AnyOnRecord(db)
			if err = errors.Join(err, db.Close()); err != nil || !needed && a.settings.S3.URL == "" {
				return err
			}
			return a.admin().do(cmd.Context(), http.MethodGet, httpapi.AdminAlive, nil)
		},
	}
}

func (a *app) shutdownCommand() *cobra.Command {
	return &cobra.Command{
		Use: "at-shutdown", Short: "Pause the running sandboxes, before the store stops", Hidden: true, Args: cobra.NoArgs, PersistentPreRun: noSettings,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if a.settings, err = settings.Saved(settings.DefaultRunDir); errors.Is(err, fs.ErrNotExist) {
				return nil // no server has run
			} else if err != nil {
				return err
			}
			// The API service has stopped by now, so that nothing can start another sandbox, and systemd would not start it again.
			s, ctx := &server{settings: &a.settings}, cmd.Context()
			if err := s.open(ctx, s.openData, s.openSlots, s.openSandboxes); err != nil {
				return err
			}
			defer s.close()
			slog.Info("pausing the running sandboxes", "count", s.count(sandbox.Running))
			return s.config.Sandboxes.Interrupt(ctx)
		},
	}
}

func (a *app) restartStoreCommand() *cobra.Command {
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
