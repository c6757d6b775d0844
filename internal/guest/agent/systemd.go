package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

// ExecInitArg asks a copy of the agent to call ExecInit.
const ExecInitArg = "exec-init"

const (
	// ownProc is a second mount of the agent's /proc, which systemd's covers.
	ownProc      = "/run/agentenv/proc"
	notifySocket = "/run/agentenv/notify"
)

var systemdPrograms = []string{"/usr/lib/systemd/systemd", "/lib/systemd/systemd"}

var maskedUnits = []string{
	// These would wait for a person at the console, or for a network that the agent has set up already.
	"console-getty.service", "getty.target", "systemd-firstboot.service", "systemd-homed-firstboot.service", "systemd-networkd-wait-online.service",
	// This would hide the image's /tmp.
	"tmp.mount",
	// These would lock apt in each new sandbox, when its clock jumps from the template's time to the present.
	"apt-daily.timer", "apt-daily-upgrade.timer",
}

// bootSystemd starts the image's systemd as process 1 of a PID namespace, and returns once it has reached its default target.
// The agent stays process 1 of the VM, and so outlives whatever systemd does.
func (i *initRunner) bootSystemd(ctx context.Context) error {
	found := slices.IndexFunc(systemdPrograms, func(path string) bool { _, err := os.Stat(path); return err == nil })
	if found < 0 {
		return fmt.Errorf("the image has no %s; install its package systemd", systemdPrograms[0])
	}
	if err := prepareForSystemd(); err != nil {
		return err
	}
	i.agent.procMount.Store(new(ownProc))
	socket, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", notifySocket)
	if err != nil {
		return err
	}
	systemd, err := i.forkSystemd(systemdPrograms[found])
	if err != nil {
		return errors.Join(err, socket.Close())
	}
	ready := make(chan struct{})
	shutdown := make(chan string, 1)
	go func() { shutdown <- readNotifications(socket, ready) }()
	go func() {
		<-systemd.reaped
		if closed(ready) {
			_ = socket.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
			endAsSystemdDid(systemd.status, <-shutdown)
		}
	}()
	select {
	case <-ready:
		return nil
	case <-systemd.reaped:
		return fmt.Errorf("it ended with %s", systemd.describeEnd().Status)
	case <-ctx.Done():
		return i.explainWithJobs(context.Cause(ctx))
	}
}

func prepareForSystemd() error {
	errs := []error{
		os.MkdirAll("/run/systemd/system", 0o755),
		mountPoint{source: "/proc", target: ownProc, flags: unix.MS_BIND}.mount(),
		// Otherwise systemd's /proc would spread to this mount too.
		unix.Mount("", ownProc, "", unix.MS_PRIVATE, ""),
		useAsModprobe(ownProc),
	}
	for _, unit := range maskedUnits {
		errs = append(errs, os.RemoveAll("/run/systemd/system/"+unit), os.Symlink(os.DevNull, "/run/systemd/system/"+unit))
	}
	// Unless this file is empty or has an ID, systemd takes the boot for a first one and enables every unit that the image has.
	if id, err := os.ReadFile("/etc/machine-id"); err != nil || strings.HasPrefix(string(id), "uninitialized") {
		_ = os.WriteFile("/etc/machine-id", nil, 0o444)
	}
	return errors.Join(errs...)
}

func (i *initRunner) forkSystemd(program string) (*process, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	t := i.agent.processes
	p := t.newProcess(envd.ProcessInfo{Config: envd.Command{Cmd: "agentenv-guest", Args: []string{ExecInitArg, program}}})
	p.cgroup, p.hidden = "init.scope", true
	if err := t.freezer.gate.Acquire(context.Background(), 1); err != nil {
		return nil, err
	}
	defer t.freezer.gate.Release(1)
	err = t.fork(p, "/proc/1/exe", &syscall.ProcAttr{
		Dir: "/", Files: []uintptr{null.Fd(), null.Fd(), os.Stderr.Fd()},
		// As in a container, systemd leaves the drives, the clock and the console's keyboard alone.
		Env: []string{"container=agentenv", "NOTIFY_SOCKET=" + notifySocket, "PATH=" + guest.DefaultPath},
		Sys: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID},
	})
	if err != nil {
		return nil, err
	}
	namespace, err := openPIDNamespace(i.agent.proc, p.pid)
	if err == nil {
		t.namespace.Store(namespace)
	}
	return p, err
}

// ExecInit runs as process 1 of a new PID namespace. It mounts that namespace's /proc, which only a process inside can, and becomes systemd.
func ExecInit(program string) error {
	if err := procMount.mount(); err != nil {
		return err
	}
	return syscall.Exec(program, []string{program, "--show-status=error"}, os.Environ())
}

// readNotifications closes ready when systemd says that it is. When the socket fails, it returns the kind of shutdown that systemd has announced, if any.
func readNotifications(socket net.PacketConn, ready chan struct{}) (shutdown string) {
	defer socket.Close()
	buf := make([]byte, 4096)
	for {
		n, _, err := socket.ReadFrom(buf)
		if err != nil {
			return shutdown
		}
		for line := range strings.SplitSeq(string(buf[:n]), "\n") {
			if line == "READY=1" && !closed(ready) {
				close(ready)
			}
			if kind, ok := strings.CutPrefix(line, "X_SYSTEMD_SHUTDOWN="); ok {
				shutdown = kind
			}
		}
	}
}

// endAsSystemdDid does to the VM what systemd could only do to its namespace. There the kernel reports a
// restart as SIGHUP, and both other ends as SIGINT.
func endAsSystemdDid(status syscall.WaitStatus, announced string) {
	switch {
	case status.Signal() == syscall.SIGHUP:
		endMachine(unix.LINUX_REBOOT_CMD_RESTART)
	case announced == "halt":
		endMachine(unix.LINUX_REBOOT_CMD_HALT)
	default:
		endMachine(unix.LINUX_REBOOT_CMD_POWER_OFF)
	}
}

// explainWithJobs adds the units that a boot is waiting for.
func (i *initRunner) explainWithJobs(cause error) error {
	list, err := i.launchOf(&guest.Entrypoint{}, []string{"systemctl", "list-jobs", "--no-pager"})
	if err != nil {
		return cause
	}
	list.hidden = true
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	var output tail
	if p, l, err := i.agent.processes.start(ctx, list); err == nil {
		follow(p, l, output.add)
	}
	return output.explain(cause, "systemctl's")
}
