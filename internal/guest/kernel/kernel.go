// Package kernel prepares a Debian kernel package for booting in a microVM.
package kernel

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/klauspost/compress/zstd"

	"agentenv/internal/durable"
	"agentenv/internal/guest"
	"agentenv/internal/guest/modules"
)

// ImageFile is the uncompressed kernel in a prepared folder.
const ImageFile = "vmlinux"

const bootModulesDir = "boot-modules"

// bootModules are what the agent needs to reach its drives and network under either VMM.
var bootModules = []string{"virtio_mmio", "virtio_pci", "virtio_blk", "virtio_net", "erofs", "overlay", "ext4"}

// Prepare unpacks the package deb into a folder of kernelsDir named by the ID that it returns.
// It also writes the whole module tree, with the BusyBox of the package shellDeb, as a tar to moduleTar.
func Prepare(ctx context.Context, deb, shellDeb, kernelsDir string, moduleTar io.Writer) (id string, err error) {
	if id, err = fileID(deb); err != nil {
		return "", err
	}
	// Beside the target, so that the finished folder can be renamed into place.
	work, err := os.MkdirTemp(kernelsDir, workPrefix)
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	root := filepath.Join(work, "root")
	out := filepath.Join(work, "out")
	if err := run(ctx, "dpkg-deb", "--extract", deb, root); err != nil {
		return "", err
	}
	images, _ := filepath.Glob(filepath.Join(root, "boot", "vmlinuz-*"))
	if len(images) != 1 {
		return "", fmt.Errorf("%s is not a kernel package: it has no boot/vmlinuz-*", deb)
	}
	release := filepath.Base(images[0])[len("vmlinuz-"):]
	if err := run(ctx, "depmod", "--basedir", root, release); err != nil {
		return "", err
	}
	tree := os.DirFS(filepath.Join(root, "lib", "modules", release))
	if err := writeFolder(out, images[0], tree); err != nil {
		return "", err
	}
	if err := extractShell(ctx, shellDeb, filepath.Join(work, "shell"), filepath.Join(root, "lib", "modules", release, guest.Shell)); err != nil {
		return "", err
	}
	if err := writeTar(moduleTar, tree); err != nil {
		return "", err
	}
	// The same package gives the same files, so a folder that is there already is as good.
	if err := os.Rename(out, filepath.Join(kernelsDir, id)); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return id, durable.SyncDir(kernelsDir)
}

func extractShell(ctx context.Context, deb, work, target string) error {
	if err := run(ctx, "dpkg-deb", "--extract", deb, work); err != nil {
		return err
	}
	if os.Rename(filepath.Join(work, "bin/busybox"), target) != nil && os.Rename(filepath.Join(work, "usr/bin/busybox"), target) != nil {
		return fmt.Errorf("%s is not a package of BusyBox: it has no bin/busybox", deb)
	}
	return nil
}

func run(ctx context.Context, name string, args ...string) error {
	if out, err := exec.CommandContext(ctx, name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("run %s: %w: %s", name, err, bytes.TrimSpace(out))
	}
	return nil
}

func fileID(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, f); err != nil {
		return "", err
	}
	return hex.EncodeToString(hash.Sum(nil)[:10]), nil
}

func writeFolder(dir, bzImage string, tree fs.FS) error {
	// A VMM reads this folder as a user of its own.
	if err := errors.Join(os.MkdirAll(filepath.Join(dir, bootModulesDir), 0o755), os.Chmod(dir, 0o755)); err != nil {
		return err
	}
	packed, err := os.ReadFile(bzImage)
	if err != nil {
		return err
	}
	elf, err := unpack(packed)
	if err != nil {
		return fmt.Errorf("unpack %s: %w", filepath.Base(bzImage), err)
	}
	if err := durable.WriteFile(filepath.Join(dir, ImageFile), elf, 0o644); err != nil {
		return err
	}
	files, err := modules.Resolve(tree, bootModules...)
	if err != nil {
		return err
	}
	for i, file := range files {
		data, err := fs.ReadFile(tree, file)
		if err != nil {
			return err
		}
		name := fmt.Sprintf("%02d-%s", i, filepath.Base(file)) // the agent loads them in name order
		if err := durable.WriteFile(filepath.Join(dir, bootModulesDir, name), data, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// unpack returns the ELF kernel inside a bzImage, found through the x86 boot protocol's header.
func unpack(image []byte) ([]byte, error) {
	const setupSectors, signature, payloadOffset, payloadLength = 0x1f1, 0x202, 0x248, 0x24c
	if len(image) < payloadLength+4 || string(image[signature:signature+4]) != "HdrS" {
		return nil, errors.New("it is not an x86 bzImage")
	}
	start := (int(image[setupSectors])+1)*512 + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLength:])) - 4 // the unpacked size follows the data
	if end < start || end > len(image) {
		return nil, errors.New("it is cut short")
	}
	decoder, err := zstd.NewReader(nil)
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	elf, err := decoder.DecodeAll(image[start:end], nil)
	if err != nil {
		return nil, fmt.Errorf("it must be compressed with zstd, as Debian's 6.12 kernels are: %w", err)
	}
	return elf, nil
}

// writeTar archives the regular files of tree without times, so that one package always gives one image.
func writeTar(w io.Writer, tree fs.FS) error {
	archive := tar.NewWriter(w)
	err := fs.WalkDir(tree, ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || !d.Type().IsRegular() {
			return err
		}
		data, err := fs.ReadFile(tree, name)
		if err != nil {
			return err
		}
		header := &tar.Header{Name: name, Mode: 0o644, Size: int64(len(data))}
		if name == guest.Shell {
			header.Mode = 0o755
		}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err = archive.Write(data)
		return err
	})
	return errors.Join(err, archive.Close())
}
