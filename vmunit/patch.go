package vmunit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
)

// ErrPatch means that a VMM was ended before its guest had run, because its memory could not be patched.
var ErrPatch = errors.New("cannot patch the VM's memory")

// Patch is what a VM's memory has in place of some parts of the memory file.
type Patch struct {
	// Path is a file with the content of the parts, one after another.
	Path  string
	Parts []byterange.Range
	// Wait, if set, is called before the patch is written, while the VMM is stopped.
	Wait func()
}

const (
	// patchStep is the bytes of one process_vm_writev. Even if each page is a piece of its own, they stay below IOV_MAX.
	patchStep   = 1 << 20
	maxPatchers = 8
)

// LoadPatched is like Load, but writes a patch over the VMM's private mapping of memory. It returns how long the VMM was stopped.
// Firecracker maps the memory and reads from it in the same API call, so it is stopped in between with ptrace.
func (s *Slot) LoadPatched(ctx context.Context, size Size, patch Patch) (time.Duration, error) {
	vm, _ := s.pool.Files.SlotDirs(s.Name)
	return patchDuring(s.process, Endpoint{VMDir: vm}.HostPath(MemoryPath), patch, func() error { return s.Load(ctx, size) })
}

// patchDuring calls load, and applies the patch at the moment at which that makes the process map the memory file.
func patchDuring(p *Process, memoryPath string, patch Patch, load func() error) (took time.Duration, err error) {
	memory, err := os.Stat(memoryPath)
	if err != nil {
		return 0, err
	}
	seized := make(chan struct{})
	patched := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		var err error
		if took, err = traceAndPatch(p, memory, patch, seized); err != nil {
			// The thread stays locked, and so ends with the goroutine. That is sure to end the tracing.
			p.Signal(unix.SIGKILL)
		} else {
			runtime.UnlockOSThread()
		}
		patched <- err
	}()
	var patchErr, loadErr error
	select {
	case patchErr = <-patched:
		if patchErr == nil { // the process mapped the file before it was asked to load
			loadErr = load()
		}
	case <-seized:
		loadErr = load()
		if loadErr != nil {
			p.Signal(unix.SIGKILL)
		}
		patchErr = <-patched
	}
	// If the load failed and the tracer only saw the process exit, the load's error is the cause.
	if patchErr == nil || loadErr != nil && errors.Is(patchErr, errExited) {
		return took, loadErr
	}
	return took, fmt.Errorf("%w: %w", ErrPatch, patchErr)
}

// traceAndPatch closes seized once it traces the process, and writes the patch once that has mapped the memory file.
// The caller must be locked to its thread.
func traceAndPatch(p *Process, memory os.FileInfo, patch Patch, seized chan<- struct{}) (took time.Duration, err error) {
	t, err := seize(p, unix.PTRACE_O_EXITKILL)
	if err != nil {
		return 0, err
	}
	close(seized)
	mappings, err := t.untilMapped(memory, memory.Size())
	if err != nil {
		return 0, err
	}
	began := time.Now()
	if patch.Wait != nil {
		patch.Wait()
	}
	err = patch.write(p.PID, mappings)
	took = time.Since(began)
	if err != nil {
		return took, err
	}
	return took, t.detach()
}

var patchBuffers = sync.Pool{New: func() any { return new([patchStep]byte) }}

// steps returns the addresses for each patchStep of the patch's file.
func (p Patch) steps(mappings []mapping) (steps [][]unix.RemoteIovec, err error) {
	var done int64
	for _, part := range p.Parts {
		for part.Size > 0 {
			var address uintptr
			n := min(part.Size, patchStep-done%patchStep)
			for _, m := range mappings {
				if within := part.Offset - m.Offset; within >= 0 && within < m.Size {
					address = m.address + uintptr(within)
					n = min(n, m.Size-within)
				}
			}
			if address == 0 {
				return nil, fmt.Errorf("the VMM has not mapped byte %d of the memory file", part.Offset)
			}
			if done%patchStep == 0 {
				steps = append(steps, nil)
			}
			steps[len(steps)-1] = append(steps[len(steps)-1], unix.RemoteIovec{Base: address, Len: int(n)})
			part = byterange.Range{Offset: part.Offset + n, Size: part.Size - n}
			done += n
		}
	}
	return steps, nil
}

func (p Patch) write(pid int, mappings []mapping) error {
	steps, err := p.steps(mappings)
	if err != nil {
		return err
	}
	content, err := os.Open(p.Path)
	if err != nil {
		return err
	}
	defer content.Close()
	var g errgroup.Group
	g.SetLimit(min(runtime.NumCPU(), maxPatchers))
	for i, places := range steps {
		g.Go(func() error {
			buf := patchBuffers.Get().(*[patchStep]byte)
			size := 0
			defer patchBuffers.Put(buf)
			for _, place := range places {
				size += place.Len
			}
			if _, err := content.ReadAt(buf[:size], int64(i)*patchStep); err != nil {
				return err
			}
			n, err := unix.ProcessVMWritev(pid, []unix.Iovec{{Base: &buf[0], Len: uint64(size)}}, places, 0)
			if err == nil && n < size {
				err = unix.EFAULT
			}
			return os.NewSyscallError("process_vm_writev", err)
		})
	}
	return g.Wait()
}
