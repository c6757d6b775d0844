package agent

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
	"agentenv/internal/guest"
)

// minFreedBytes is how much the filesystem may have freed before a capture looks for its free blocks.
const minFreedBytes = 16 << 20

// freeBlocks tells the host which blocks of the writable drive hold nothing, since no VMM's drive takes discards.
type freeBlocks struct {
	mu sync.Mutex
	// top is the filesystem's root folder, and stat has the drive's counters. Both are nil until it is mounted.
	top, stat *os.File
	// surplusAtScan is the surplus at the last scan.
	surplusAtScan int64
}

// follow keeps top open from now on.
func (f *freeBlocks) follow(top *os.File) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.stat, err = os.Open("/sys/block/" + path.Base(guest.DiskDevice) + "/stat"); err != nil {
		return err
	}
	f.top = top
	f.surplusAtScan = f.surplus()
	return nil
}

// surplus is the bytes written to the drive, less those in use. It grows when blocks are freed or overwritten.
func (f *freeBlocks) surplus() int64 {
	const sectorsWritten, sectorSize = 6, 512
	var fs unix.Statfs_t
	var text [256]byte
	n, _ := unix.Pread(int(f.stat.Fd()), text[:], 0)
	counters := bytes.Fields(text[:max(n, 0)])
	if len(counters) <= sectorsWritten || unix.Fstatfs(int(f.top.Fd()), &fs) != nil {
		return f.surplusAtScan
	}
	sectors, _ := strconv.ParseInt(string(counters[sectorsWritten]), 10, 64)
	return sectors*sectorSize - int64(fs.Blocks-fs.Bfree)*fs.Bsize
}

func (f *freeBlocks) worthScanning() bool {
	if !f.mu.TryLock() { // a scan that the host gave up on is stuck
		return false
	}
	defer f.mu.Unlock()
	if f.top == nil {
		return false
	}
	// Blocks that are in use and were never written, as after fallocate, must not hide what is freed later.
	surplus := f.surplus()
	f.surplusAtScan = min(f.surplusAtScan, surplus)
	return surplus-f.surplusAtScan >= minFreedBytes
}

func (f *freeBlocks) scan(within byterange.Set) (byterange.Set, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// Syncing a folder commits the journal, and ext4 counts a block as free only once its release is committed.
	if err := f.top.Sync(); err != nil {
		return nil, err
	}
	f.surplusAtScan = f.surplus()
	var stat unix.Stat_t
	if err := unix.Fstat(int(f.top.Fd()), &stat); err != nil {
		return nil, err
	}
	var free []byterange.Range
	for _, r := range within {
		if err := eachExtent(f.top, uint32(stat.Dev), r, func(e fsmap) {
			if e.flags&fsmapSpecialOwner != 0 && e.owner == fsmapOwnerFree {
				free = append(free, byterange.Range{Offset: int64(e.physical), Size: int64(e.length)})
			}
		}); err != nil {
			return nil, fmt.Errorf("map the filesystem: %w", err)
		}
	}
	return byterange.Of(math.MaxInt64, free).Intersect(within).Largest(guest.MaxFreeRanges), nil
}

// These are from linux/fsmap.h.
const (
	fsIocGetFsmap     = 0xc0c0583b
	fsmapSpecialOwner = 0x10
	fsmapLast         = 0x20
	fsmapOwnerFree    = 1
)

type fsmap struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

type fsmapQuery struct {
	_, _, capacity, count uint32
	_                     [6]uint64
	low, high             fsmap
	extents               [512]fsmap
}

func eachExtent(folder *os.File, device uint32, within byterange.Range, visit func(fsmap)) error {
	q := &fsmapQuery{
		low:  fsmap{device: device, physical: uint64(within.Offset)},
		high: fsmap{device: device, physical: uint64(within.End() - 1), flags: math.MaxUint32, owner: math.MaxUint64, offset: math.MaxUint64},
	}
	q.capacity = uint32(len(q.extents))
	for {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, folder.Fd(), fsIocGetFsmap, uintptr(unsafe.Pointer(q))); errno != 0 {
			return errno
		}
		for _, e := range q.extents[:q.count] {
			visit(e)
			q.low = e
		}
		if q.count == 0 || q.low.flags&fsmapLast != 0 || q.low.physical+q.low.length >= uint64(within.End()) {
			return nil
		}
	}
}
