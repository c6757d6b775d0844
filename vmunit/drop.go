package vmunit

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
)

const (
	// syscallSize is the length of the instruction syscall.
	syscallSize = 2
	// maxWaitForRest is how long a paused VMM may take to reach a wait before Drop gives up.
	maxWaitForRest = 10 * time.Second

	futexWait, futexWaitBitset, futexCommandMask = 0, 9, 0x7f
)

// OpenMemory returns the RAM of the slot's guest.
func (s *Slot) OpenMemory() (*Memory, error) { return OpenMemory(s.process.PID, MemoryPath) }

// Drop gives pages of a paused guest back to the host. They have the content of the memory file again.
//
// Only a process itself can drop its pages, so the VMM is made to call madvise in place of the call in which it waits.
func (s *Slot) Drop(pages byterange.Set) error {
	memory, err := s.OpenMemory()
	if err != nil {
		return err
	}
	defer memory.Close()
	defer s.lastCost.Store(nil)
	return drop(s.process, memory.places(pages, math.MaxInt64/2), maxWaitForRest)
}

func drop(p *Process, places []mapping, patience time.Duration) error {
	done := make(chan error)
	go func() {
		// The thread stays locked, and so ends with the goroutine. That is sure to end the tracing.
		runtime.LockOSThread()
		// Without PTRACE_O_EXITKILL, the VMM outlives a crash of this process. At worst its wait then seems to have ended early.
		t, err := seize(p, 0)
		for i := 0; err == nil && i < len(places); i++ {
			err = t.callInsteadOfWait(patience, unix.SYS_MADVISE, uint64(places[i].address), uint64(places[i].Size), unix.MADV_DONTNEED)
		}
		if t != nil {
			err = errors.Join(err, t.detach())
		}
		done <- err
	}()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(patience):
			// The VMM ignores this signal. It only ends the tracer's wait, in case the VMM is blocked in some other call.
			p.Signal(unix.SIGWINCH)
		}
	}
}

// entersWait reports whether a thread is about to make a call that may return 0 for no reason.
func entersWait(r unix.PtraceRegs) bool {
	if int64(r.Rax) != -int64(unix.ENOSYS) { // it is leaving the call
		return false
	}
	switch r.Orig_rax {
	case unix.SYS_FUTEX:
		return r.Rsi&futexCommandMask == futexWait || r.Rsi&futexCommandMask == futexWaitBitset
	case unix.SYS_POLL, unix.SYS_PPOLL, unix.SYS_EPOLL_WAIT, unix.SYS_EPOLL_PWAIT, unix.SYS_RESTART_SYSCALL:
		return true
	}
	return false
}

// callInsteadOfWait replaces the thread's next wait with another call, and leaves it about to begin that wait again.
func (t *tracee) callInsteadOfWait(patience time.Duration, call, first, second, third uint64) (err error) {
	var wait unix.PtraceRegs
	for began := time.Now(); !entersWait(wait); {
		if time.Since(began) > patience {
			return errors.New("the VMM does not come to rest")
		}
		if wait, err = t.nextCall(); err != nil {
			return err
		}
	}
	other := wait
	other.Orig_rax, other.Rdi, other.Rsi, other.Rdx = call, first, second, third
	if err := unix.PtraceSetRegs(t.pid, &other); err != nil {
		return err
	}
	if other, err = t.nextCall(); err != nil {
		return err
	}
	wait.Rip, wait.Rax = wait.Rip-syscallSize, wait.Orig_rax
	if err := unix.PtraceSetRegs(t.pid, &wait); err != nil {
		return err
	}
	if other.Rax != 0 {
		return fmt.Errorf("system call %d in the VMM: %w", call, unix.Errno(-other.Rax))
	}
	return nil
}
