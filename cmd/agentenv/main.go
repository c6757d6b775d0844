// Command agentenv is the server, its helper services and the CLI.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"agentenv/settings"
)

// version is set by the build.
var version = "development"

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
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})))
	return nil
}

func main() {
	a := new(app)
	root := &cobra.Command{
		Use: "agentenv", Short: "MicroVM sandboxes that pause, resume and fork, driven by E2B's SDKs", Version: version,
		SilenceUsage: true, SilenceErrors: true, PersistentPreRunE: a.loadSettings,
	}
	root.PersistentFlags().StringVar(&a.configFile, "config", "", "settings `file` (default "+settings.DefaultFile+")")
	root.AddCommand(
		a.serveCommand(), a.setupCommand(), a.doctorCommand(), a.envCommand(), a.statusCommand(), a.pullCommand(), a.gcCommand(),
		a.runCommand(), a.execCommand(), a.lsCommand(), a.pauseCommand(), a.resumeCommand(), a.forkCommand(), a.rmCommand(),
		a.storeCommand(), a.imagesCommand(), jailCommand(), qemuCommand(),
	)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	err := root.ExecuteContext(ctx)
	if code, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(code))
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "agentenv:", err)
		os.Exit(1)
	}
}
