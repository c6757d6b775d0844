package kernel

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/klauspost/compress/zstd"

	"agentenv/internal/guest"
)

// bzImage wraps a payload as the x86 boot protocol does, after one sector of setup code.
func bzImage(payload []byte) []byte {
	const payloadOffset = 16
	image := make([]byte, 2*512+payloadOffset)
	image[0x1f1] = 1
	copy(image[0x202:], "HdrS")
	binary.LittleEndian.PutUint32(image[0x248:], payloadOffset)
	binary.LittleEndian.PutUint32(image[0x24c:], uint32(len(payload)+4))
	return slices.Concat(image, payload, []byte("size"))
}

func compressed(t *testing.T, content string) []byte {
	encoder, err := zstd.NewWriter(nil)
	if err != nil {
		t.Fatal(err)
	}
	return encoder.EncodeAll([]byte(content), nil)
}

func TestImagesThatCannotBeUnpacked(t *testing.T) {
	whole := bzImage(compressed(t, "the kernel"))
	for want, image := range map[string][]byte{
		"not an x86 bzImage":   make([]byte, 4096),
		"cut short":            whole[:len(whole)-5],
		"compressed with zstd": bzImage([]byte("\xfd7zXZ\x00")),
	} {
		if _, err := unpack(image); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error about %q", err, want)
		}
	}
}

// readCPIO returns the names in a "newc" archive, in order, and the content of each.
func readCPIO(t *testing.T, archive []byte) (names []string, content map[string]string) {
	const headerSize = 110
	content = map[string]string{}
	for at := 0; at < len(archive); {
		header := string(archive[at : at+headerSize])
		size, sizeErr := strconv.ParseInt(header[54:62], 16, 32)
		nameSize, nameErr := strconv.ParseInt(header[94:102], 16, 32)
		if !strings.HasPrefix(header, "070701") || errors.Join(sizeErr, nameErr) != nil {
			t.Fatalf("there is no header at %d", at)
		}
		name := string(archive[at+headerSize:][:nameSize-1])
		at = (at + headerSize + int(nameSize) + 3) &^ 3
		names = append(names, name)
		content[name] = string(archive[at:][:size])
		at = (at + int(size) + 3) &^ 3
	}
	return names, content
}

func TestTheInitramfsHasTheAgentAndTheBootModulesInOrder(t *testing.T) {
	tree := fstest.MapFS{
		"modules.dep":     {Data: []byte("ext4.ko: jbd2.ko\njbd2.ko:\nunused.ko:\n")},
		"modules.builtin": {Data: []byte("virtio_mmio.ko\nvirtio_pci.ko\nvirtio_blk.ko\nvirtio_net.ko\nerofs.ko\noverlay.ko\n")},
		"ext4.ko":         {Data: []byte("ext4's code")},
		"jbd2.ko":         {Data: []byte("jbd2")},
	}
	work := t.TempDir()
	dir, image, agent := filepath.Join(work, "out"), filepath.Join(work, "vmlinuz"), filepath.Join(work, "agent")
	if err := errors.Join(
		os.WriteFile(image, bzImage(compressed(t, "the kernel")), 0o600), os.WriteFile(agent, []byte("agent"), 0o600),
		writeFolder(dir, image, tree), WriteInitramfs(dir, agent),
	); err != nil {
		t.Fatal(err)
	}
	if elf, err := os.ReadFile(filepath.Join(dir, ImageFile)); string(elf) != "the kernel" {
		t.Errorf("the kernel is %q: %v", elf, err)
	}
	archive, err := os.ReadFile(filepath.Join(dir, InitramfsFile))
	if err != nil {
		t.Fatal(err)
	}
	names, content := readCPIO(t, archive)
	want := []string{"init", "modules", "modules/00-jbd2.ko", "modules/01-ext4.ko", "TRAILER!!!"}
	if !slices.Equal(names, want) || content["init"] != "agent" || content["modules/01-ext4.ko"] != "ext4's code" {
		t.Errorf("the archive has %q: %q", names, content)
	}
}

func TestTheModulesTarDependsOnlyOnNamesAndContent(t *testing.T) {
	var archives [2]bytes.Buffer
	for i := range archives {
		modified := time.Unix(int64(1000*(i+1)), 0)
		tree := fstest.MapFS{"kernel/a.ko": {Mode: 0o600, ModTime: modified}, guest.Shell: {ModTime: modified}}
		if err := writeTar(&archives[i], tree); err != nil {
			t.Fatal(err)
		}
	}
	if !bytes.Equal(archives[0].Bytes(), archives[1].Bytes()) {
		t.Error("the archives differ")
	}
	modes := map[string]int64{}
	archive := tar.NewReader(&archives[0])
	header, err := archive.Next()
	for ; err == nil; header, err = archive.Next() {
		modes[header.Name] = header.Mode
	}
	if !errors.Is(err, io.EOF) || !maps.Equal(modes, map[string]int64{"kernel/a.ko": 0o644, guest.Shell: 0o755}) {
		t.Errorf("the modes are %v: %v", modes, err)
	}
}
