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
	"agentenv/internal/build"
	"agentenv/internal/daemon"
	"agentenv/internal/durable"
	"agentenv/internal/guest"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/mcpgateway"
	"agentenv/internal/setup"
	"agentenv/internal/templates"
)

// extra is a template that setup makes only on request.
type extra struct {
	name string
	// fetch builds its system as file. content names the chief packages of that.
	file, content string
	fetch         func(d setup.Debian, ctx context.Context, dir string) error
	make          func(c *client, ctx context.Context, system *imagecache.Local) error
}

var extras = []extra{
	{templates.Interpreter, setup.InterpreterFile, "Jupyter, pandas and Node", setup.Debian.FetchInterpreter, (*client).makeInterpreter},
	{templates.Docker, setup.DockerFile, "Docker and systemd", setup.Debian.FetchDocker, (*client).makeDocker},
	{mcpgateway.Name, setup.GatewayFile, "Docker, systemd and Node", setup.Debian.FetchGateway, (*client).makeGateway},
	{templates.Desktop, setup.DesktopFile, "Xfce, Firefox and noVNC", setup.Debian.FetchDesktop, (*client).makeDesktop},
}

func setupCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "setup", Short: "Install the guest kernel, Firecracker and the base template", Args: cobra.NoArgs,
		Long: "Install the guest kernel, Firecracker (on a host with KVM) and the base template, then test them by forking a VM.\n" +
			"It uses the running server, or starts one for the purpose. Running it again updates the kernel and base; sandboxes keep theirs.",
	}
	from := cmd.Flags().String("from", "", "take the files from this `folder` and use no network")
	download := cmd.Flags().String("download", "", "only fetch the files that are missing from this `folder`, for --from")
	ifNeeded := cmd.Flags().Bool("if-needed", false, "after a setup that succeeded, only install a Firecracker release that is missing")
	wanted := map[string]*bool{}
	for _, e := range extras {
		wanted[e.name] = cmd.Flags().Bool(templates.SetupFlag(e.name), false, "also make the template "+e.name+"; after a setup that succeeded, only that")
	}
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
		todo.extras = slices.DeleteFunc(slices.Clone(extras), func(e extra) bool { return !*wanted[e.name] })
		if (*ifNeeded || len(todo.extras) > 0 && *download == "") && exists(a.settings.Data(setUpMark)) {
			todo = parts{firecracker: todo.firecracker && !exists(c.Firecracker), extras: todo.extras}
		}
		switch {
		case *download != "":
			return a.download(cmd.Context(), *download, todo)
		case len(todo.files()) == 0:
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

// parts is what setup is to install: the pinned Firecracker, the kernel with the template base, which may be slim, and more templates.
type parts struct {
	firecracker, guest, slim bool
	extras                   []extra
}

// files returns the names of what they are installed from.
func (p parts) files() (names []string) {
	if p.firecracker {
		names = append(names, setup.FirecrackerFile)
	}
	if p.guest {
		names = append(names, setup.KernelFile, setup.ShellFile, setup.BaseFile)
	}
	for _, e := range p.extras {
		names = append(names, e.file)
	}
	return names
}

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
	for _, e := range todo.extras {
		if err := step("Fetching "+e.content+" from Debian", func() error { return e.fetch(debian, ctx, dir) }); err != nil {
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
	for _, name := range todo.files() {
		if _, err := os.Stat(filepath.Join(files, name)); err != nil {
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
	for _, e := range todo.extras {
		if err := step("Making the template "+e.name, func() error { return e.make(a.admin(), ctx, systemImage(files, e.file)) }); err != nil {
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
		return a.admin().importImage(ctx, systemImage(files, setup.BaseFile), pullOptions{name: auth.SharedTeam + "/" + templates.Base})
	})
}

func systemImage(files, name string) *imagecache.Local {
	return imagecache.RootTar(filepath.Join(files, name), "LANG=C.UTF-8")
}

// withDocker are the options of a shared template in which Docker runs.
func withDocker(name string) pullOptions {
	// The daemon and a small Compose stack fit in half of this, and builds need the rest.
	const memoryMiB = 2048
	return pullOptions{name: auth.SharedTeam + "/" + name, init: guest.InitSystemd, Size: templates.Size{MemoryMiB: memoryMiB}}
}

func (c *client) makeDocker(ctx context.Context, system *imagecache.Local) error {
	return c.importImage(ctx, system, withDocker(templates.Docker))
}

// makeGateway adds this very program to the system, where it is the gateway.
func (c *client) makeGateway(ctx context.Context, system *imagecache.Local) error {
	gateway := imagecache.LocalLayer{Open: func() (io.ReadCloser, error) { return mcpgateway.Layer("/proc/self/exe") }}
	return c.importImage(ctx, system.With(gateway), withDocker(mcpgateway.Name))
}

func (c *client) makeDesktop(ctx context.Context, image *imagecache.Local) error {
	// Xfce needs a quarter of this, and a browser the rest.
	const memoryMiB = 2048
	return c.buildOn(ctx, image, templates.Desktop, memoryMiB, func(job buildJob, system string) error {
		// Where it sees no desktop, xdg-open waits for the application, which the SDKs' timeout then kills with it.
		steps := []build.Step{{Type: "ENV", Args: []string{"XDG_CURRENT_DESKTOP", "XFCE"}}}
		return job.run(ctx, httpapi.BuildRequest{FromTemplate: system, Steps: steps, ReadyCmd: setup.DesktopRehearsal}, io.Discard)
	})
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
