package vmunit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
)

const (
	// awakeBytes of a sleeping guest stay in RAM, from the chunks that it has written least of. Those hold the structures of
	// the kernel and the agent, which its timers and its next command need. The full ones hold bulk data.
	awakeBytes, awakeChunk = 16 << 20, 2 << 20
	// pageOutStep is how much is paged out before the next look at the context.
	pageOutStep = 16 << 20
)

// Sleep moves most of a running guest's own pages to swap. The kernel brings each one back when the guest next touches it.
func (s *Slot) Sleep(ctx context.Context) error {
	memory, err := s.OpenMemory()
	if err != nil {
		return err
	}
	defer memory.Close()
	defer s.lastCost.Store(nil)
	resident, err := memory.anonymous(memory.All(), pagePresent)
	if err != nil {
		return err
	}
	for _, place := range memory.places(bulkOf(resident), pageOutStep) {
		if err := cmp.Or(ctx.Err(), s.process.pageOut(place)); err != nil {
			return err
		}
	}
	if cgroup := s.pool.Supervisor.vmCgroup(s.Name); cgroup != "" {
		return emptyCache(ctx, cgroup)
	}
	return nil
}

// bulkOf returns the chunks of a guest's own pages that do not stay in RAM.
func bulkOf(resident byterange.Set) byterange.Set {
	type chunk struct {
		byterange.Range
		used int64
	}
	var chunks []chunk
	for _, r := range resident.Outer(awakeChunk) {
		for at := r.Offset; at < r.End(); at += awakeChunk {
			whole := byterange.Range{Offset: at, Size: awakeChunk}
			chunks = append(chunks, chunk{whole, byterange.Set{whole}.Intersect(resident).Bytes()})
		}
	}
	slices.SortStableFunc(chunks, func(a, b chunk) int { return cmp.Compare(a.used, b.used) })
	var total int64
	var bulk []byterange.Range
	for _, c := range chunks {
		if total += c.used; total > awakeBytes {
			bulk = append(bulk, c.Range)
		}
	}
	return byterange.Of(math.MaxInt64, bulk)
}

func (p *Process) pageOut(place mapping) error {
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	closedErr := raw.Control(func(fd uintptr) {
		vector := unix.RemoteIovec{Base: place.address, Len: int(place.Size)}
		if _, _, errno := unix.Syscall6(unix.SYS_PROCESS_MADVISE, fd, uintptr(unsafe.Pointer(&vector)), 1, unix.MADV_PAGEOUT, 0, 0); errno != 0 {
			err = os.NewSyscallError("process_madvise", errno)
		}
	})
	return errors.Join(closedErr, err)
}

// emptyCache frees the pages that a cgroup only caches. Those that have just been written to swap are among them, and
// until they are freed the host does not count them as available.
func emptyCache(ctx context.Context, cgroup string) error {
	for before := int64(math.MaxInt64); ctx.Err() == nil; {
		stat, err := os.ReadFile(cgroup + "/memory.stat")
		if errors.Is(err, os.ErrNotExist) { // the host has no memory controller
			return nil
		} else if err != nil {
			return err
		}
		cached := numberAfter(stat, "\nfile ") + numberAfter(stat, "\nswapcached ")
		if cached < awakeChunk || cached >= before {
			return nil
		}
		before = cached
		// EAGAIN means that it has freed less than that.
		if err := os.WriteFile(cgroup+"/memory.reclaim", fmt.Append(nil, min(cached, 4*pageOutStep)), 0); err != nil && !errors.Is(err, unix.EAGAIN) {
			return err
		}
	}
	return ctx.Err()
}
