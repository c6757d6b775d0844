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
)

// ErrPatch means that a VMM was ended before its guest had run, because its memory could not be patched.
var ErrPatch = errors.New("cannot patch the VM's memory")

// Range is a part of a file, in bytes.
type Range struct{ Offset, Size int64 }

// Patch is what a VM's memory has in place of some parts of the memory file.
type Patch struct {
	// Path is a file with the content of the parts, one after another.
	Path  string
	Parts []Range
}

const (
	// patchStep has fewer pages than the kernel takes pieces in one call.
	patchStep   = 1 << 20
	maxPatchers = 8
)

// LoadPatched is Load with a patch written over the VMM's private mapping, and returns how long the writing took.
// Firecracker reads the guest's memory while it loads, and has no step between that and the mapping. So it is held there with ptrace.
func (s *Slot) LoadPatched(ctx context.Context, size Size, patch Patch) (time.Duration, error) {
	vm, _ := s.pool.Files.SlotDirs(s.Name)
	return patchDuring(s.process, Endpoint{VMDir: vm}.HostPath(MemoryPath), patch, func() error { return s.Load(ctx, size) })
}

func patchDuring(p *Process, memoryPath string, patch Patch, load func() error) (took time.Duration, err error) {
	memory, err := os.Stat(memoryPath)
	if err != nil {
		return 0, err
	}
	seized, patched := make(chan struct{}), make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		t, err := seize(p)
		var mappings []mapping
		if err == nil {
			close(seized)
			mappings, err = t.untilMapped(memory, memory.Size())
		}
		if began := time.Now(); err == nil {
			err = patch.write(p.PID, mappings)
			took = time.Since(began)
		}
		if err == nil {
			err = t.letGo()
		}
		if err != nil {
			p.Signal(unix.SIGKILL)
		} else {
			runtime.UnlockOSThread() // else the thread ends, which is sure to end the tracing
		}
		patched <- err
	}()
	var failed error
	select {
	case failed = <-patched:
		if failed == nil { // it had mapped the file unasked
			err = load()
		}
	case <-seized:
		if err = load(); err != nil {
			p.Signal(unix.SIGKILL)
		}
		failed = <-patched
	}
	if failed != nil && (err == nil || !errors.Is(failed, errExited)) {
		err = fmt.Errorf("%w: %w", ErrPatch, failed)
	}
	return took, err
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
					address, n = m.address+uintptr(within), min(n, m.Size-within)
				}
			}
			if address == 0 {
				return nil, fmt.Errorf("the VMM has not mapped byte %d of the memory file", part.Offset)
			}
			if done%patchStep == 0 {
				steps = append(steps, nil)
			}
			steps[len(steps)-1] = append(steps[len(steps)-1], unix.RemoteIovec{Base: address, Len: int(n)})
			part, done = Range{part.Offset + n, part.Size - n}, done+n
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
			buf, size := patchBuffers.Get().(*[patchStep]byte), 0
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
