package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/guest/envd"
	"agentenv/httpapi"
	"agentenv/sandbox"
	"agentenv/templates"
)

// exec runs a program in a sandbox. A failure of the program is an exitCode.
func (c *client) exec(ctx context.Context, id, token, user string, command envd.Command, stdout, stderr io.Writer) error {
	header := http.Header{httpapi.SandboxHeader: {id}, httpapi.TokenHeader: {token}}
	end, err := envd.NewClient(c.http, c.base, header).Run(ctx, command, user, stdout, stderr)
	switch {
	case err != nil:
		return fmt.Errorf("run %s in sandbox %s: %w", command.Cmd, id, err)
	case !end.Exited:
		return fmt.Errorf("%s ended by %s", command.Cmd, end.Error)
	case end.ExitCode != 0:
		return exitCode(end.ExitCode)
	}
	return nil
}

// commandFlags are the flags of the commands that run a program.
type commandFlags struct {
	user, dir string
	env       []string
}

func (f *commandFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.user, "user", "u", "", "run as this user instead of the sandbox's default")
	cmd.Flags().StringVarP(&f.dir, "workdir", "w", "", "run in this directory")
	cmd.Flags().StringArrayVarP(&f.env, "env", "e", nil, "set a variable, as `NAME=VALUE`")
}

func (f *commandFlags) variables() (map[string]string, error) {
	env := map[string]string{}
	for _, pair := range f.env {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, fmt.Errorf("--env takes NAME=VALUE, not %q", pair)
		}
		env[name] = value
	}
	return env, nil
}

func (a *app) execCommand() *cobra.Command {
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
			s, err := get[httpapi.Detail](cmd.Context(), a.api(), sandboxPath(id, ""))
			if err != nil {
				return err
			}
			if s.State == sandbox.Paused {
				return fmt.Errorf("sandbox %[1]s is paused; run agentenv resume %[1]s", id)
			}
			command := envd.Command{Cmd: argv[0], Args: argv[1:], Envs: env, Cwd: flags.dir}
			return a.api().exec(cmd.Context(), id, s.EnvdAccessToken, flags.user, command, os.Stdout, os.Stderr)
		},
	}
	cmd.Flags().SetInterspersed(false) // what follows the ID is the program's
	flags.register(cmd)
	return cmd
}

func (a *app) runCommand() *cobra.Command {
	var flags commandFlags
	cmd := &cobra.Command{
		Use:   "run [flags] [TEMPLATE] [-- PROGRAM [ARGUMENT...]]",
		Short: "Start a sandbox and print its ID, or run one program in a new sandbox",
		Long:  "Start a sandbox of TEMPLATE, by default base, and print its ID.\nWith a program, run that instead, kill the sandbox and exit with the program's status.",
	}
	flags.register(cmd)
	timeout := timeoutFlag(cmd)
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
		ctx, api := cmd.Context(), a.api()
		s, err := api.create(ctx, template, *timeout, env)
		if err != nil {
			return err
		}
		if len(argv) == 0 {
			fmt.Println(s.SandboxID)
			return nil
		}
		err = api.exec(ctx, s.SandboxID, s.EnvdAccessToken, flags.user, envd.Command{Cmd: argv[0], Args: argv[1:], Cwd: flags.dir}, os.Stdout, os.Stderr)
		return errors.Join(err, api.kill(ctx, s.SandboxID))
	}
	return cmd
}
