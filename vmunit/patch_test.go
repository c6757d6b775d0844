package vmunit

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/internal/byterange"
)

const (
	page       = 4096
	memorySize = 1024 * page
)

// loader waits for a line of Python, as a VMM waits to be told to load.
const loader = `
import hashlib, mmap, signal, sys, threading
memory = open(sys.argv[1], "rb")
def mapped(offset, size, file=memory):
    return mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, offset=offset)
signal.signal(signal.SIGUSR1, lambda *_: print("signalled", end=" "))
print("ready", flush=True)
exec(input())
print(hashlib.sha256(b"".join(regions)).hexdigest(), flush=True)
`

// patchLoader returns what a loader prints after the script, and what it would if its memory were patched.
func patchLoader(t *testing.T, seed uint64, script string, spoil func(*Patch)) (got, want string, err error) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	r, dir := rand.New(rand.NewPCG(seed, 0)), t.TempDir()
	original := bytes.Repeat([]byte{1}, memorySize)
	path, patch, patched := filepath.Join(dir, "memory"), Patch{Path: filepath.Join(dir, "patch")}, bytes.Clone(original)
	var content []byte
	for at := 0; at < memorySize; at += page * r.IntN(20) {
		part := patched[at:min(at+page*(1+r.IntN(40)), memorySize)]
		for i := range part {
			part[i] = byte(r.Uint32())
		}
		content, patch.Parts = append(content, part...), append(patch.Parts, byterange.Range{Offset: int64(at), Size: int64(len(part))})
		at += len(part)
	}
	check(errors.Join(os.WriteFile(path, original, 0o600), os.WriteFile(patch.Path, content, 0o600)))
	spoil(&patch)

	cmd := exec.CommandContext(t.Context(), "python3", "-c", loader, path, patch.Path)
	in, err1 := cmd.StdinPipe()
	out, err2 := cmd.StdoutPipe()
	check(errors.Join(err1, err2, cmd.Start()))
	p, err := watch(cmd.Process.Pid)
	lines := bufio.NewReader(out)
	_, err1 = lines.ReadString('\n')
	check(errors.Join(err, err1))
	_, err = patchDuring(p, path, patch, func() (err error) {
		fmt.Fprintln(in, script)
		got, err = lines.ReadString('\n')
		return err
	})
	<-p.Exited()
	if after, _ := os.ReadFile(path); !bytes.Equal(after, original) {
		t.Error("the patch has reached the file")
	}
	sum := sha256.Sum256(patched)
	return strings.TrimSpace(got), hex.EncodeToString(sum[:]), err
}

func TestAPatchIsInPlaceBeforeTheVMMReadsItsMemory(t *testing.T) {
	for seed := range uint64(4) {
		split := page * (1 + 250*seed)
		script := fmt.Sprintf(`signal.raise_signal(signal.SIGUSR1); other = mapped(0, 4096, open(sys.argv[2], "rb")); regions = [mapped(0, %d), mapped(%[1]d, %d)]`, split, memorySize-split)
		if got, want, err := patchLoader(t, seed, script, func(*Patch) {}); err != nil || got != "signalled "+want {
			t.Errorf("seed %d: the VMM read %q, not %s; %v", seed, got, want, err)
		}
	}
}

func TestAPatchIsNotReadBeforeItsWaitIsOver(t *testing.T) {
	late := func(p *Patch) {
		written := p.Path
		p.Path += ".late"
		p.Wait = func() { _ = os.Rename(written, written+".late") }
	}
	if got, want, err := patchLoader(t, 0, fmt.Sprintf("regions = [mapped(0, %d)]", memorySize), late); err != nil || got != want {
		t.Errorf("the VMM read %q, not %s; %v", got, want, err)
	}
}

func TestAVMMThatCannotBePatchedNeverGoesOn(t *testing.T) {
	whole := fmt.Sprintf("regions = [mapped(0, %d)]", memorySize)
	for name, c := range map[string]struct {
		script   string
		spoil    func(*Patch)
		ourFault bool
	}{
		"the patch cannot be read":       {whole, func(p *Patch) { _ = os.Truncate(p.Path, page) }, true},
		"a part lies outside the memory": {whole, func(p *Patch) { p.Parts[0].Offset = memorySize }, true},
		"it runs without a mapping":      {"threading.Thread().start(); regions = []", func(*Patch) {}, true},
		"it exits":                       {"sys.exit(1)", func(*Patch) {}, false},
	} {
		if got, _, err := patchLoader(t, 0, c.script, c.spoil); err == nil || errors.Is(err, ErrPatch) != c.ourFault || got != "" {
			t.Errorf("%s: the VMM printed %q; %v", name, got, err)
		}
	}
}
