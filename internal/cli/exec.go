package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
	"agentenv/internal/templates"
)

// interruptGrace is how long the program of run gets to end after Ctrl-C.
const interruptGrace = 2 * time.Second

// commandFlags are the flags of the commands that run a program.
type commandFlags struct {
	user, dir string
	env       []string
	noInput   bool
}

func (f *commandFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.user, "user", "u", "", "run as this user instead of the sandbox's default")
	cmd.Flags().StringVarP(&f.dir, "workdir", "w", "", "run in this directory")
	cmd.Flags().StringArrayVarP(&f.env, "env", "e", nil, "set a variable, as `NAME=VALUE`")
}

func (f *commandFlags) registerInput(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&f.noInput, "no-stdin", "n", false, "give the program no input, instead of this command's")
}

func (f *commandFlags) input() io.Reader {
	if f.noInput {
		return nil
	}
	return os.Stdin
}

func (f *commandFlags) variables() (map[string]string, error) {
	return pairs("--env", f.env)
}

func execCommand(a *app) *cobra.Command {
	var flags commandFlags
	cmd := &cobra.Command{
		Use: "exec [flags] ID [--] PROGRAM [ARGUMENT...]", Short: "Run a program in a sandbox and exit with its status", Args: cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			id, argv := args[0], args[1:]
			if argv[0] == "--" && len(argv) > 1 {
				argv = argv[1:]
			}
			env, err := flags.variables()
			if err != nil {
				return err
			}
			agent, err := a.api().enter(cmd.Context(), id)
			if err != nil {
				return err
			}
			command := envd.Command{Cmd: argv[0], Args: argv[1:], Envs: env, Cwd: flags.dir}
			return agent.attend(cmd.Context(), envd.StartRequest{Process: command}, flags.user, flags.input())
		},
	}
	cmd.Flags().SetInterspersed(false) // what follows the ID is the program's
	flags.register(cmd)
	flags.registerInput(cmd)
	return cmd
}

func shellCommand(a *app) *cobra.Command {
	var flags commandFlags
	cmd := &cobra.Command{
		Use: "shell ID", Short: "Open a login shell in a sandbox", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			env, err := flags.variables()
			if err != nil {
				return err
			}
			if !isTerminal(os.Stdin) {
				return errors.New("shell needs a terminal; agentenv exec ID bash reads a script")
			}
			agent, err := a.api().enter(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			cooked, err := term.MakeRaw(int(os.Stdin.Fd()))
			if err != nil {
				return err
			}
			defer func() { _ = term.Restore(int(os.Stdin.Fd()), cooked) }()
			// Images seldom know the rarer terminals, and those all understand this one.
			env["TERM"] = cmp.Or(env["TERM"], "xterm-256color")
			shell := envd.Command{Cmd: "/bin/bash", Args: []string{"-i", "-l"}, Envs: env, Cwd: flags.dir}
			return agent.attend(cmd.Context(), envd.StartRequest{Process: shell, PTY: terminalSize()}, flags.user, os.Stdin)
		},
	}
	flags.register(cmd)
	return cmd
}

func runCommand(a *app) *cobra.Command {
	var flags commandFlags
	cmd := &cobra.Command{
		Use:   "run [flags] [TEMPLATE] [-- PROGRAM [ARGUMENT...]]",
		Short: "Start a sandbox and print its ID, or run one program in a new sandbox",
		Long:  "Start a sandbox of TEMPLATE, by default base, and print its ID.\nWith a program, run that instead, kill the sandbox and exit with the program's status.",
	}
	flags.register(cmd)
	flags.registerInput(cmd)
	timeout := timeoutFlag(cmd)
	chosenInit := cmd.Flags().String("init", "", initHelp+" (default: the template's choice)")
	volumes := cmd.Flags().StringArrayP("volume", "v", nil, "mount a volume, as `NAME:PATH`")
	readLabels := addLabelFlag(cmd)
	var size templates.Size
	cmd.Flags().IntVar(&size.VCPUs, "cpus", 0, "its CPUs (default: the template's)")
	cmd.Flags().IntVar(&size.MemoryMiB, "memory", 0, "its memory in `MiB` (default: the template's)")
	cmd.Flags().IntVar(&size.DiskMiB, "disk", 0, "its writable disk in `MiB` (default: the template's)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		template, argv := templates.Base, []string(nil)
		if dash := cmd.ArgsLenAtDash(); dash >= 0 {
			args, argv = args[:dash], args[dash:]
		}
		switch {
		case len(args) > 1:
			return errors.New("run takes one template; put -- before the program")
		case len(argv) == 0 && flags.user+flags.dir != "":
			return errors.New("--user and --workdir apply to a program, and none is given")
		case len(args) == 1:
			template = args[0]
		}
		env, err := flags.variables()
		if err != nil {
			return err
		}
		mounts, err := parseMounts(*volumes)
		if err != nil {
			return err
		}
		ctx, api := cmd.Context(), a.api()
		metadata, err := readLabels()
		if err != nil {
			return err
		}
		if *chosenInit != "" {
			metadata[httpapi.InitKey] = *chosenInit
		}
		s, err := api.create(ctx, template, *timeout, createOptions{env, metadata, mounts, size})
		if err != nil {
			return err
		}
		if len(argv) == 0 {
			fmt.Println(s.SandboxID)
			return nil
		}
		// Ctrl-C must end the sandbox even if the program ignores it.
		defer context.AfterFunc(ctx, func() { time.AfterFunc(interruptGrace, func() { _ = api.kill(ctx, s.SandboxID) }) })()
		start := envd.StartRequest{Process: envd.Command{Cmd: argv[0], Args: argv[1:], Cwd: flags.dir}}
		err = api.inside(s.SandboxID, s.EnvdAccessToken).attend(ctx, start, flags.user, flags.input())
		return errors.Join(err, api.kill(ctx, s.SandboxID))
	}
	return cmd
}
