package agent

import (
	"context"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// busyBoxRequests are the signals by which BusyBox's reboot, halt and poweroff ask init to act.
var busyBoxRequests = map[os.Signal]int{
	syscall.SIGTERM: unix.LINUX_REBOOT_CMD_RESTART,
	syscall.SIGUSR1: unix.LINUX_REBOOT_CMD_HALT,
	syscall.SIGUSR2: unix.LINUX_REBOOT_CMD_POWER_OFF,
}

// catchSignals keeps a stray kill in the guest from ending init, and with it the VM.
func catchSignals() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT,
		syscall.SIGABRT, syscall.SIGILL, syscall.SIGTRAP, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGSTKFLT, syscall.SIGSYS)
	go func() {
		for sig := range signals {
			program, _ := filepath.EvalSymlinks("/sbin/reboot")
			if command, ok := busyBoxRequests[sig]; ok && filepath.Base(program) == "busybox" {
				endMachine(command)
			}
		}
	}()
}

// endMachine flushes the disk and stops the kernel, which tells the host on the console.
func endMachine(command int) {
	// A volume that does not answer would hold up a flush of everything for ever.
	ctx, cancel := context.WithTimeout(context.Background(), fullFlushLimit)
	_ = flushWithin(ctx, make(turn, 1)) // it stops either way
	cancel()
	log.Fatal(unix.Reboot(command))
}
