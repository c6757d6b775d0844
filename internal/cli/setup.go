package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/imagecache"
	"agentenv/internal/auth"
	"agentenv/internal/daemon"
	"agentenv/internal/durable"
	"agentenv/internal/guest"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/mcpgateway"
	"agentenv/internal/setup"
	"agentenv/internal/templates"
)

func setupCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "setup", Short: "Install the guest kernel, Firecracker and the base template", Args: cobra.NoArgs,
		Long: "Install the guest kernel, Firecracker (on a host with KVM) and the base template, then test them by forking a VM.\n" +
			"It uses the running server, or starts one for the purpose. Running it again updates the kernel and base; sandboxes keep theirs.",
	}
	from := cmd.Flags().String("from", "", "take the files from this `folder` and use no network")
	download := cmd.Flags().String("download", "", "only fetch the files that are missing from this `folder`, for --from")
	ifNeeded := cmd.Flags().Bool("if-needed", false, "after a setup that succeeded, only install a Firecracker release that is missing")
	interpreter := cmd.Flags().Bool("code-interpreter", false, "also make the template "+templates.Interpreter+"; after a setup that succeeded, only that")
	docker := cmd.Flags().Bool("docker", false, "also make the template "+templates.Docker+"; after a setup that succeeded, only that")
	gateway := cmd.Flags().Bool("mcp", false, "also make the template "+mcpgateway.Name+"; after a setup that succeeded, only that")
	slim := cmd.Flags().Bool("slim", false, "leave the compilers and Node out of "+templates.Base+", which makes it less than half as large")
	cmd.MarkFlagsMutuallyExclusive("from", "download")
	cmd.MarkFlagsMutuallyExclusive("from", "slim")
	cmd.MarkFlagsMutuallyExclusive("if-needed", "download")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		c, err := daemon.Choose(&a.settings)
		if err != nil {
			return err
		}
		if *slim && *download == "" && a.settings.Setup.Files != "" {
			return errors.New("--slim chooses what is downloaded, and the setting setup.files names files that are there already")
		}
		todo := parts{firecracker: c.Firecracker != "" && a.settings.Firecracker.Binary == "", guest: true, slim: *slim}
		if (*ifNeeded || (*interpreter || *docker || *gateway) && *download == "") && exists(a.settings.Data(setUpMark)) {
			todo = parts{firecracker: todo.firecracker && !exists(c.Firecracker)}
		}
		todo.interpreter, todo.docker, todo.gateway = *interpreter, *docker, *gateway
		switch {
		case *download != "":
			return a.download(cmd.Context(), *download, todo)
		case todo == parts{}:
			fmt.Println("agentenv is set up already.")
			return nil
		}
		err = a.setUp(cmd.Context(), cmp.Or(*from, a.settings.Setup.Files), c, todo)
		if err != nil {
			daemon.Notify("STATUS=Failed: " + strings.Join(strings.Fields(err.Error()), " "))
		}
		return err
	}
	return cmd
}

// parts is what setup is to install: the pinned Firecracker, the kernel with the template base, which may be slim, and three more templates.
type parts struct{ firecracker, guest, slim, interpreter, docker, gateway bool }

// setUpMark is an empty file in the data folder of a host whose setup has passed its test.
const setUpMark = "setup.done"

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (a *app) download(ctx context.Context, dir string, todo parts) error {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	s := a.settings.Setup
	debian := setup.Debian{Mirror: s.DebianMirror, SecurityMirror: s.DebianSecurityMirror, Proxy: setup.FindProxy(ctx, s.Proxy)}
	if todo.firecracker {
		if err := step("Fetching Firecracker "+setup.Firecracker.Version, func() error { return setup.Firecracker.Fetch(ctx, debian.Proxy, dir) }); err != nil {
			return err
		}
	}
	if todo.interpreter {
		if err := step("Fetching Jupyter, pandas and Node from Debian", func() error { return debian.FetchInterpreter(ctx, dir) }); err != nil {
			return err
		}
	}
	if todo.docker {
		if err := step("Fetching Docker and systemd from Debian", func() error { return debian.FetchDocker(ctx, dir) }); err != nil {
			return err
		}
	}
	if todo.gateway {
		if err := step("Fetching Docker, systemd and Node from Debian", func() error { return debian.FetchGateway(ctx, dir) }); err != nil {
			return err
		}
	}
	if !todo.guest {
		return nil
	}
	if err := step("Fetching the guest kernel from Debian", func() error { return debian.FetchKernel(ctx, dir) }); err != nil {
		return err
	}
	if err := step("Fetching BusyBox from Debian", func() error { return debian.FetchShell(ctx, dir) }); err != nil {
		return err
	}
	return step("Fetching the base system from Debian", func() error { return debian.FetchBase(ctx, dir, todo.slim) })
}

func (a *app) setUp(ctx context.Context, files string, c daemon.Choices, todo parts) (err error) {
	if err := setup.FirstUnmet(slices.Concat(setup.ServerRequirements, setup.SetupRequirements)); err != nil {
		return err
	}
	if !todo.firecracker { // before minutes of downloading
		if _, _, err := c.Driver.Probe(ctx); err != nil {
			return err
		}
	}
	stop, err := a.ensureServer(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stop()) }()
	if files == "" {
		// A failed run leaves these for the next to go on from.
		files = a.settings.Data("downloads")
		if err := a.download(ctx, files, todo); err != nil {
			return err
		}
		defer func() {
			if err == nil {
				err = os.RemoveAll(files)
			}
		}()
	}
	if err := a.install(ctx, files, todo); err != nil {
		return err
	}
	status, err := get[httpapi.Status](ctx, a.admin(), httpapi.AdminStatus)
	if err != nil {
		return err
	}
	if err := durable.WriteFile(a.settings.Data(setUpMark), nil, 0o600); err != nil {
		return err
	}
	outcome := fmt.Sprintf("agentenv is set up, on %s.", describeVMM(status.VMM))
	daemon.Notify("STATUS=" + outcome)
	fmt.Println(outcome)
	return nil
}

func (a *app) install(ctx context.Context, files string, todo parts) error {
	for name, needed := range map[string]bool{
		setup.KernelFile: todo.guest, setup.ShellFile: todo.guest, setup.BaseFile: todo.guest,
		setup.FirecrackerFile: todo.firecracker, setup.InterpreterFile: todo.interpreter, setup.DockerFile: todo.docker, setup.GatewayFile: todo.gateway,
	} {
		if _, err := os.Stat(filepath.Join(files, name)); err != nil && needed {
			return fmt.Errorf("%w; agentenv setup --download makes such a folder", err)
		}
	}
	if todo.firecracker {
		if err := step("Installing Firecracker", func() error {
			if err := setup.Firecracker.Install(files, daemon.VersionDir(&a.settings)); err != nil {
				return err
			}
			return a.admin().do(ctx, http.MethodPost, httpapi.AdminVMM, nil)
		}); err != nil {
			return err
		}
	}
	if todo.guest {
		if err := a.installGuest(ctx, files); err != nil {
			return err
		}
	}
	if todo.interpreter {
		if err := step("Making the template "+templates.Interpreter, func() error { return a.admin().makeInterpreter(ctx, files) }); err != nil {
			return err
		}
	}
	if todo.docker {
		if err := step("Making the template "+templates.Docker, func() error { return a.admin().makeDocker(ctx, files) }); err != nil {
			return err
		}
	}
	if todo.gateway {
		if err := step("Making the template "+mcpgateway.Name, func() error { return a.admin().makeGateway(ctx, files) }); err != nil {
			return err
		}
	}
	status, err := get[httpapi.Status](ctx, a.admin(), httpapi.AdminStatus)
	if err != nil {
		return err
	}
	dropsPages := a.settings.Sandbox.Reclaim && !status.VMM.Emulated
	return step("Testing: pause, resume and fork", func() error { return selfTest(ctx, a.admin(), dropsPages) })
}

func (a *app) installGuest(ctx context.Context, files string) error {
	if err := step("Preparing the guest kernel", func() error { return a.installKernel(ctx, files) }); err != nil {
		return err
	}
	return step("Making the template "+templates.Base, func() error {
		return a.admin().importImage(ctx, imagecache.RootTar(filepath.Join(files, setup.BaseFile), "LANG=C.UTF-8"), pullOptions{name: auth.SharedTeam + "/" + templates.Base})
	})
}

// withDocker are the options of a shared template in which Docker runs.
func withDocker(name string) pullOptions {
	// The daemon and a small Compose stack fit in half of this, and builds need the rest.
	const memoryMiB = 2048
	return pullOptions{name: auth.SharedTeam + "/" + name, init: guest.InitSystemd, Size: templates.Size{MemoryMiB: memoryMiB}}
}

func (c *client) makeDocker(ctx context.Context, files string) error {
	return c.importImage(ctx, imagecache.RootTar(filepath.Join(files, setup.DockerFile), "LANG=C.UTF-8"), withDocker(templates.Docker))
}

// makeGateway adds this very program to the system, where it is the gateway.
func (c *client) makeGateway(ctx context.Context, files string) error {
	gateway := imagecache.LocalLayer{Open: func() (io.ReadCloser, error) { return mcpgateway.Layer("/proc/self/exe") }}
	return c.importImage(ctx, imagecache.RootTar(filepath.Join(files, setup.GatewayFile), "LANG=C.UTF-8").With(gateway), withDocker(mcpgateway.Name))
}

func (a *app) installKernel(ctx context.Context, files string) error {
	modules, err := os.CreateTemp("", "agentenv-modules-")
	if err != nil {
		return err
	}
	defer os.Remove(modules.Name())
	id, err := kernel.Prepare(ctx, filepath.Join(files, setup.KernelFile), filepath.Join(files, setup.ShellFile), a.settings.Data("kernels"), modules)
	if err = errors.Join(err, modules.Close()); err != nil {
		return err
	}
	return a.admin().do(ctx, http.MethodPost, httpapi.AdminKernel+"?id="+id, imagecache.RootTar(modules.Name()).Stream())
}

// ensureServer starts a server with only the admin socket, unless one is running, and returns how to stop what it started.
func (a *app) ensureServer(ctx context.Context) (stop func() error, err error) {
	if err := a.admin().do(ctx, http.MethodGet, httpapi.AdminAlive, nil); !errors.Is(err, errNoServer) {
		return func() error { return nil }, err
	}
	return daemon.StartLocal(ctx, &a.settings)
}
