package cli

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	dockerconfig "github.com/docker/cli/cli/config"
	"github.com/docker/cli/cli/config/credentials"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/build"
	"agentenv/internal/buildcontext"
	"agentenv/internal/templates"
)

type buildOptions struct {
	name, file     string
	args           []string
	noCache, quiet bool
	size           templates.Size
	dockerfile     build.Dockerfile
}

func buildCommand(a *app) *cobra.Command {
	var o buildOptions
	cmd := &cobra.Command{
		Use: "build -t NAME CONTEXT", Short: "Make a template from a Dockerfile", Args: cobra.ExactArgs(1),
		Long: "Make a template from a Dockerfile, as docker build makes an image. CONTEXT is a folder. BuildKit runs in a VM on the server.\n" +
			"FROM can name a template that is only an image, such as base. It prints the name of exactly this build.\n" +
			"The server is given your Docker logins for Docker Hub, and for the registries that the Dockerfile or its arguments name.",
		Example: "  agentenv build -t task --build-arg PYTHON=3.13 --memory 2048 .",
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.api().buildDockerfile(cmd.Context(), args[0], o)
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.name, "tag", "t", "", "the template's `name`, optionally with :tag")
	flags.StringVarP(&o.file, "file", "f", "", "the Dockerfile's `path`, or - for standard input (default: CONTEXT/Dockerfile)")
	flags.StringArrayVar(&o.args, "build-arg", nil, "set a build argument, as `NAME=VALUE`, or as NAME to pass on a variable")
	flags.StringVar(&o.dockerfile.Target, "target", "", "the `stage` to build (default: the last)")
	flags.BoolVar(&o.noCache, "no-cache", false, "run every step, in a new builder")
	flags.BoolVar(&o.dockerfile.Pull, "pull", false, "resolve the tags of base images afresh")
	flags.BoolVarP(&o.quiet, "quiet", "q", false, "show no progress")
	addSizeFlags(cmd, &o.size)
	flags.StringVar(&o.dockerfile.Init, "init", "", initHelp+" (default: none)")
	_ = cmd.MarkFlagRequired("tag") // the flag exists
	return cmd
}

func (c *client) buildDockerfile(ctx context.Context, folder string, o buildOptions) (err error) {
	files, err := buildcontext.Open(folder, o.file, os.Stdin)
	if err != nil {
		return err
	}
	d := o.dockerfile
	d.Content, d.Ignore, d.Args = files.Dockerfile, files.Ignore, buildArgs(o.args)
	d.Logins = loginsFor(ctx, string(d.Content)+" "+strings.Join(slices.Collect(maps.Values(d.Args)), " "))
	request := map[string]any{"name": o.name}
	for field, value := range map[string]int{"cpuCount": o.size.VCPUs, "memoryMB": o.size.MemoryMiB, "diskSizeMB": o.size.DiskMiB} {
		if value != 0 {
			request[field] = value
		}
	}
	reserved, err := post[httpapi.Reserved](ctx, c, "/v3/templates", request)
	if err != nil {
		return err
	}
	job := buildJob{c, reserved}
	defer func() {
		if err != nil {
			job.cancel(ctx)
		}
	}()
	archive, err := files.Pack(ctx, job.MaxUploadBytes)
	if err != nil {
		return err
	}
	defer archive.Close()
	d.ContextHash = archive.Hash
	if err := job.upload(ctx, archive.Hash, archive.Content()); err != nil {
		return fmt.Errorf("send the context: %w", err)
	}
	progress := io.Writer(os.Stderr)
	if o.quiet {
		progress = io.Discard
	}
	fmt.Fprintf(progress, "The server keeps this log at %s/status\n", job.path())
	if err := job.run(ctx, httpapi.BuildRequest{Dockerfile: &d, Force: o.noCache}, progress); err != nil {
		return err
	}
	fmt.Println(job.Names[0] + ":" + job.BuildID)
	return nil
}

// buildArgs reads the values of --build-arg as Docker does: a name alone takes its value from the environment, if that has one.
func buildArgs(given []string) map[string]string {
	args := map[string]string{}
	for _, pair := range given {
		name, value, set := strings.Cut(pair, "=")
		if !set {
			value, set = os.LookupEnv(name)
		}
		if set {
			args[name] = value
		}
	}
	return args
}

var registryName = regexp.MustCompile(`[\w.-]+(:\d+)?`)

// loginsFor returns the user's logins for Docker Hub and for the registries that a text mentions. The others are none of the server's business.
func loginsFor(ctx context.Context, text string) map[string]authn.AuthConfig {
	mentioned := append(registryName.FindAllString(text, -1), "index.docker.io")
	logins := map[string]authn.AuthConfig{}
	config := dockerconfig.LoadDefaultConfigFile(os.Stderr)
	for _, key := range slices.Concat(slices.Collect(maps.Keys(config.AuthConfigs)), slices.Collect(maps.Keys(config.CredentialHelpers))) {
		host := credentials.ConvertToHostname(key)
		if !slices.Contains(mentioned, host) {
			continue
		}
		if login, err := imagecache.DockerLogin(ctx, host+"/any"); err != nil {
			fmt.Fprintln(os.Stderr, "agentenv: building without a login:", err)
		} else if login != nil {
			logins[host] = *login
		}
	}
	return logins
}
