package vmunit

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/byterange"
)

// sleeper writes 2 to all its memory, and then waits as a paused VMM does. For each line it prints the first byte of some pages.
const sleeper = `
import mmap, select, sys
file = open(sys.argv[1], "rb")
memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
memory[:] = b"\2" * len(memory)
waiter = select.poll()
waiter.register(0)
while True:
    print(*memory[: 6 * 4096 : 4096], flush=True)
    while sys.argv[2] == "poll" and not waiter.poll():
        pass
    input()
`

type sleeperProcess struct {
	*Process
	memory *Memory
	in     io.Writer
	out    *bufio.Reader
}

func startSleeper(t *testing.T, waitsIn string) sleeperProcess {
	path := filepath.Join(t.TempDir(), "memory")
	cmd := exec.CommandContext(t.Context(), "python3", "-c", sleeper, path, waitsIn)
	in, err1 := cmd.StdinPipe()
	out, err2 := cmd.StdoutPipe()
	if err := errors.Join(err1, err2, os.WriteFile(path, bytes.Repeat([]byte{1}, memorySize), 0o600), cmd.Start()); err != nil {
		t.Fatal(err)
	}
	s := sleeperProcess{in: in, out: bufio.NewReader(out)}
	_, err := s.out.ReadString('\n')
	s.Process, err1 = watch(cmd.Process.Pid)
	s.memory, err2 = OpenMemory(cmd.Process.Pid, path)
	if err := errors.Join(err, err1, err2); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.memory.Close)
	return s
}

func (s sleeperProcess) expect(t *testing.T, want string) {
	t.Helper()
	fmt.Fprintln(s.in)
	if got, err := s.out.ReadString('\n'); strings.TrimSpace(got) != want {
		t.Errorf("its pages begin with %q, not %s; %v", got, want, err)
	}
}

func TestDroppedPagesAreFreedAndHaveTheFilesContentAgain(t *testing.T) {
	s := startSleeper(t, "poll")
	before := s.cost()
	dropped := byterange.Set{{Offset: page, Size: 2 * page}, {Offset: 5 * page, Size: memorySize - 5*page}}
	if err := drop(s.Process, s.memory.places(dropped, 64*page), maxWaitForRest); err != nil {
		t.Fatal(err)
	}
	if changed, err := s.memory.Changed(s.memory.All()); !slices.Equal(changed, s.memory.All().Subtract(dropped)) {
		t.Errorf("it still has %v; %v", changed, err)
	}
	if after := s.cost(); before.PrivateBytes-after.PrivateBytes < memorySize/2 || after.CPU < before.CPU || after.CPU == 0 {
		t.Errorf("it cost %+v, and then %+v", before, after)
	}
	s.expect(t, "2 1 1 2 2 1")
}

func TestAVMMOutlivesATracerThatEndsInTheMiddleOfACall(t *testing.T) {
	s := startSleeper(t, "poll")
	failed := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends as it would in a crash
		tracee, err := seize(s.Process, 0)
		var r unix.PtraceRegs
		for err == nil && !entersWait(r) {
			r, err = tracee.nextCall()
		}
		r.Orig_rax, r.Rdi, r.Rsi, r.Rdx = unix.SYS_MADVISE, uint64(s.memory.mappings[0].address), page, unix.MADV_DONTNEED
		failed <- errors.Join(err, unix.PtraceSetRegs(s.PID, &r))
	}()
	if err := <-failed; err != nil {
		t.Fatal(err)
	}
	s.expect(t, "1 2 2 2 2 2")
}

func TestAVMMThatWaitsInAnotherCallIsLeftAsItIs(t *testing.T) {
	s := startSleeper(t, "read")
	if err := drop(s.Process, s.memory.places(s.memory.All(), memorySize), 20*time.Millisecond); err == nil {
		t.Error("a read was replaced")
	}
	s.expect(t, "2 2 2 2 2 2")
}

func TestASleepingGuestKeepsItsThinlyWrittenChunks(t *testing.T) {
	var resident byterange.Set
	for chunk := range int64(100) {
		resident = resident.Append(byterange.Range{Offset: chunk * awakeChunk, Size: awakeChunk / 16})
	}
	data := byterange.Range{Offset: 100 * awakeChunk, Size: 50 * awakeChunk}
	resident = resident.Append(data)
	kept := resident.Subtract(bulkOf(resident))
	if kept.Bytes() > awakeBytes || kept.Subtract(byterange.Set{data}).Bytes() != 100*awakeChunk/16 {
		t.Errorf("it keeps %v", kept)
	}
}
