// Package cli has the commands of the program agentenv, and their client of the API.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"agentenv/internal/daemon"
	"agentenv/internal/journal"
	"agentenv/internal/settings"
)

// exitCode ends the program with a status and no message.
type exitCode int

func (c exitCode) Error() string { return "exit status " + strconv.Itoa(int(c)) }

// app is what the commands share.
type app struct {
	configFile string
	settings   settings.Settings
}

func (a *app) loadSettings(*cobra.Command, []string) (err error) {
	if a.settings, err = settings.Load(a.configFile); err != nil {
		return err
	}
	var level slog.Level
	if err := level.UnmarshalText([]byte(a.settings.LogLevel)); err != nil {
		return err
	}
	slog.SetDefault(slog.New(journal.NewHandler(level)))
	return nil
}

func rootCommand(a *app) *cobra.Command {
	root := &cobra.Command{
		Use: "agentenv", Short: "MicroVM sandboxes that pause, resume and fork, driven by E2B's SDKs", Version: daemon.Version,
		Long: "agentenv runs sandboxes as microVMs that pause, resume and fork, and serves E2B's API.\n" +
			"Commands on sandboxes call the server at E2B_API_URL or E2B_DOMAIN with E2B_API_KEY, or else this host's, which needs root.",
		SilenceUsage: true, SilenceErrors: true, PersistentPreRunE: a.loadSettings, DisableAutoGenTag: true,
	}
	root.PersistentFlags().StringVar(&a.configFile, "config", "", "settings `file` (default "+settings.DefaultFile+")")
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, cmd := range commands {
			cmd.GroupID = title
			root.AddCommand(cmd)
		}
	}
	group("From any machine:",
		runCommand(a), a.takesID(execCommand(a)), a.takesID(shellCommand(a)), cpCommand(a), lsCommand(a), topCommand(a), inspectCommand(a),
		a.takesID(logsCommand(a)), a.takesID(historyCommand(a)), a.takesID(diffCommand(a)), a.takesID(labelCommand(a)), exportCommand(a),
		pauseCommand(a), resumeCommand(a), a.takesID(forkCommand(a)), a.takesID(rollbackCommand(a)), rmCommand(a), killCommand(a),
		snapshotCommand(a), buildCommand(a), templateCommand(a), gcCommand(a),
		mcpCommand(a), uiCommand(a), secretCommand(a), volumeCommand(a), teamCommand(a), keyCommand(a), nodesCommand(a), nodeCommand(a))
	group("On the host:",
		serveCommand(a), setupCommand(a), doctorCommand(a), envCommand(a), caCommand(a), statusCommand(a), pullCommand(a), cacheCommand(a), restartStoreCommand(a), fsckCommand(a), benchCommand(a))
	root.AddCommand(
		storeCommand(), imagesCommand(), volumeServiceCommand(), egressCommand(), unmountCommand(), jailCommand(), qemuCommand(),
		bootCommand(a), shutdownCommand(a), generatorCommand(a), dataDirCommand(a), manualCommand())
	return root
}

// Main runs the command that args name, and returns the status to exit with.
func Main(args []string) int {
	slog.SetDefault(slog.New(journal.NewHandler(slog.LevelInfo)))
	root := programCommand(filepath.Base(args[0]))
	root.SetArgs(args[1:])
	if filepath.Base(args[0]) == generatorLink {
		root.SetArgs(append([]string{generatorName}, args[1:]...))
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	err := root.ExecuteContext(ctx)
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, root.Name()+":", visible(err.Error())) // it may quote a guest
		return 1
	}
	return 0
}
