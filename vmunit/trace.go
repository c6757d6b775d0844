package vmunit

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
)

// tracee is the main thread of a process under ptrace. The kernel takes calls about it only from the thread that seized it.
type tracee struct {
	pid int
	// signal is one that the thread was about to get when it stopped.
	signal unix.Signal
}

// mapping is a part of a file in a process's memory.
type mapping struct {
	byterange.Range
	address uintptr
}

// seize stops a process's main thread. The caller must be locked to its own thread.
// With PTRACE_O_EXITKILL among the options, the process is killed if that thread ends before it has let go.
func seize(p *Process, options int) (*tracee, error) {
	if err := unix.PtraceSeize(p.PID); err != nil {
		return nil, fmt.Errorf("trace the VMM: %w", err)
	}
	if !p.alive() { // the process has ended, and its PID has been reused
		return nil, errExited
	}
	t := &tracee{pid: p.PID}
	if err := unix.PtraceInterrupt(t.pid); err != nil {
		return nil, err
	}
	if _, err := t.wait(); err != nil {
		return nil, err
	}
	return t, unix.PtraceSetOptions(t.pid, unix.PTRACE_O_TRACESYSGOOD|options)
}

// wait waits for the next stop, and reports whether that is at either end of a system call.
func (t *tracee) wait() (inCall bool, err error) {
	var status unix.WaitStatus
	for {
		_, err = unix.Wait4(t.pid, &status, unix.WALL, nil)
		if !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if err != nil || !status.Stopped() {
		return false, errExited
	}
	inCall = status.StopSignal() == unix.SIGTRAP|0x80
	t.signal = 0
	if event := status >> 16; !inCall && event == 0 {
		t.signal = status.StopSignal()
	}
	return inCall, nil
}

// nextCall lets the thread run until it enters or leaves a system call, and returns its registers.
func (t *tracee) nextCall() (r unix.PtraceRegs, err error) {
	for inCall := false; !inCall; {
		if err := unix.PtraceSyscall(t.pid, int(t.signal)); err != nil {
			return r, errExited
		}
		if inCall, err = t.wait(); err != nil {
			return r, err
		}
	}
	if unix.PtraceGetRegs(t.pid, &r) != nil {
		return r, errExited
	}
	return r, nil
}

// untilMapped lets the thread run until it has mapped size bytes of a file privately, and no further.
func (t *tracee) untilMapped(file os.FileInfo, size int64) (mappings []mapping, err error) {
	for size > 0 {
		r, err := t.nextCall()
		if err != nil {
			return nil, err
		}
		// The thread stops on entry to a call too. The result is then -ENOSYS, so that stop is skipped like a failed call.
		call := r.Orig_rax
		result := int64(r.Rax)
		length := int64(r.Rsi)
		flags := r.R10
		fd := int32(r.R8)
		offset := int64(r.R9)
		if call == unix.SYS_CLONE || call == unix.SYS_CLONE3 {
			return nil, errors.New("the VMM starts its threads without having mapped the memory file")
		}
		if call != unix.SYS_MMAP || result < 0 || flags&(unix.MAP_PRIVATE|unix.MAP_ANONYMOUS) != unix.MAP_PRIVATE {
			continue
		}
		if mapped, err := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", t.pid, fd)); err == nil && os.SameFile(mapped, file) {
			mappings = append(mappings, mapping{byterange.Range{Offset: offset, Size: length}, uintptr(result)})
			size -= length
		}
	}
	return mappings, nil
}

func (t *tracee) detach() error { return unix.PtraceDetach(t.pid) }
