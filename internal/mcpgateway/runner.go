package mcpgateway

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"agentenv/internal/durable"
)

const (
	maxMessageBytes = 16 << 20
	// stopPatience is how long a process has between SIGTERM and SIGKILL.
	stopPatience = 3 * time.Second
)

// runner makes the processes of one server.
type runner struct {
	spec
	// home has all that belongs to the server.
	home string
	// inherited are the sandbox's variables.
	inherited []string
	out       *output
}

func newRunner(s spec, workDir string, inherited []string, log io.Writer) *runner {
	return &runner{spec: s, home: filepath.Join(workDir, "servers", s.label()), inherited: inherited, out: newOutput(s, log)}
}

// dir is where a command runs, and where a repository is cloned to.
func (r *runner) dir() string { return filepath.Join(r.home, "files") }

func (r *runner) command(ctx context.Context, dir string, args ...string) *exec.Cmd {
	// The shell only looks the program up, in the server's PATH where Go would use the gateway's.
	cmd := exec.CommandContext(ctx, "/bin/sh", append([]string{"-c", `exec "$@"`, Name}, args...)...)
	cmd.Dir, cmd.Stderr, cmd.Env = dir, r.out, slices.Clone(r.inherited)
	for name, value := range r.Env {
		if r.Image == "" || !fitsEnvFile(value) {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	cmd.WaitDelay = stopPatience
	return cmd
}

func (r *runner) run(ctx context.Context, what, dir string, args ...string) error {
	cmd := r.command(ctx, dir, args...)
	cmd.Stdout = r.out
	// A process that the command leaves behind may hold its output open.
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return fmt.Errorf("%s failed: %w", what, err)
	}
	r.out.takeTail()
	return nil
}

func (r *runner) dockerSucceeds(ctx context.Context, args ...string) bool {
	cmd := r.command(ctx, "/", append([]string{"docker"}, args...)...)
	cmd.Stderr = nil
	return cmd.Run() == nil
}

func (r *runner) pull(ctx context.Context) error {
	return r.run(ctx, "docker pull", "/", "docker", "pull", "--quiet", r.Image)
}

// prepare pulls, clones and installs whatever has not been.
func (r *runner) prepare(ctx context.Context) error {
	if err := os.MkdirAll(r.home, 0o755); err != nil {
		return err
	}
	if r.Image != "" {
		if r.dockerSucceeds(ctx, "image", "inspect", r.Image) {
			return nil
		}
		return r.pull(ctx)
	}
	if _, err := os.Stat(r.dir()); err != nil && r.Repository != "" {
		if err := r.clone(ctx); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(r.dir(), 0o755); err != nil {
		return err
	}
	mark := filepath.Join(r.home, "installed")
	if done, _ := os.ReadFile(mark); r.Install == "" || string(done) == r.Install {
		return nil
	}
	if err := r.run(ctx, "installCmd", r.dir(), "bash", "-c", r.Install); err != nil {
		return err
	}
	return durable.WriteFile(mark, []byte(r.Install), 0o600)
}

// clone works in another folder, so that half a clone is never taken for a whole one.
func (r *runner) clone(ctx context.Context) error {
	const script = `rm -rf partial && GIT_TERMINAL_PROMPT=0 git clone --quiet --depth=1 --recurse-submodules -- "$1" partial && mv partial "$2"`
	return r.run(ctx, "git clone", r.home, "sh", "-c", script, Name, r.Repository, r.dir())
}

// fitsEnvFile reports whether Docker can read the value from a file of variables, which has one short line for each.
func fitsEnvFile(value string) bool {
	return len(value) < 32<<10 && !strings.ContainsAny(value, "\r\n")
}

// dockerRun has no variable's value among its arguments. Most go in a file, since ones like HOME would steer Docker's client.
func (r *runner) dockerRun(ctx context.Context) ([]string, error) {
	container, envFile := "mcp-"+r.label(), filepath.Join(r.home, "env")
	// A container can outlive its client. If this fails to remove one, docker run says so.
	r.dockerSucceeds(ctx, "rm", "--force", container)
	args := []string{"docker", "run", "--rm", "--interactive", "--init", "--log-driver=none", "--name=" + container, "--env-file=" + envFile}
	var lines bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(r.Env)) {
		if fitsEnvFile(r.Env[name]) {
			fmt.Fprintf(&lines, "%s=%s\n", name, r.Env[name])
		} else {
			args = append(args, "--env="+name)
		}
	}
	for _, volume := range r.Volumes {
		args = append(args, "--volume="+volume)
	}
	if r.User != "" {
		args = append(args, "--user="+r.User)
	}
	if r.NoNetwork {
		args = append(args, "--network=none")
	}
	return slices.Concat(args, []string{r.Image}, r.Args), durable.WriteFile(envFile, lines.Bytes(), 0o600)
}

// start runs the server until ctx ends. wait returns how it ended, once nothing is left of it.
func (r *runner) start(ctx context.Context) (transport mcp.Transport, wait func() string, err error) {
	args, dir := r.Args, r.dir()
	if r.Image != "" {
		dir = r.home
		if args, err = r.dockerRun(ctx); err != nil {
			return nil, nil, err
		}
	}
	cmd := r.command(ctx, dir, args...)
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, nil, err
	}
	stdout, printed := io.Pipe()
	cmd.Stdout = printed
	if err := cmd.Start(); err != nil {
		return nil, nil, err
	}
	ended := make(chan struct{})
	go func() {
		_ = cmd.Wait() // ProcessState says how
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		printed.Close()
		close(ended)
	}()
	wait = func() string {
		<-ended
		return cmd.ProcessState.String()
	}
	return &mcp.IOTransport{Reader: r.onlyMessages(stdout), Writer: stdin, MaxLineLength: maxMessageBytes}, wait, nil
}

// onlyMessages sends to the log what else a server prints, such as npm's banner, which would break the connection.
func (r *runner) onlyMessages(stdout io.ReadCloser) io.ReadCloser {
	messages, w := io.Pipe()
	go func() {
		defer stdout.Close()
		lines := bufio.NewScanner(stdout)
		lines.Buffer(nil, maxMessageBytes)
		for lines.Scan() {
			line, to := bytes.TrimSpace(lines.Bytes()), io.Writer(r.out)
			if bytes.HasPrefix(line, []byte("{")) && bytes.Contains(line, []byte(`"jsonrpc"`)) {
				to = w
			}
			_, _ = fmt.Fprintf(to, "%s\n", line) // after the connection has closed, the rest may still explain why
		}
		if lines.Err() != nil {
			w.CloseWithError(fmt.Errorf("it sent a message over the limit of %d MiB", maxMessageBytes>>20))
		}
		w.Close()
	}()
	return messages
}
