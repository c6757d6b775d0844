package bench

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/httpapi"
	"agentenv/internal/byterange"
	"agentenv/internal/guest"
	"agentenv/internal/ids"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// baseline runs the same VMM and guest from flat files on the data folder's filesystem, with the memory in the page cache.
// It is not charged for its jail, its tap or its own copies of the memory and the disk, all of which are ready before its clock starts.
type baseline struct {
	dir, runDir string
	store       *snapshots.Client
	// source is a slot of the store without a VM, from which the flat files are copied and the read-only drives are read.
	source string
	size   vmunit.Size
	pool   *vmunit.Pool
	host   *network.Host
	// oneFile gives the next VM the memory file that others have had, in place of a copy.
	oneFile bool
	driver  vmunit.Driver
}

func newBaseline(r *runner) (b *baseline, err error) {
	var snapshot string
	if _, err := r.Call(r.ctx, http.MethodGet, httpapi.AdminSnapshot+"?template="+url.QueryEscape(r.Template), nil, &snapshot); err != nil {
		return nil, err
	}
	platform, err := r.Store.Describe(r.ctx, snapshot)
	if err != nil {
		return nil, err
	}
	b = &baseline{
		dir: filepath.Join(r.DataDir, "bench"), runDir: filepath.Join(r.RunDir, "bench"), store: r.Store, source: ids.New(), driver: r.Driver,
		size: vmunit.Size{VCPUs: platform.VCPUs, MemoryMiB: platform.MemoryMiB},
	}
	if err := errors.Join(os.RemoveAll(b.dir), os.Mkdir(b.dir, 0o755), r.Store.OpenSlot(r.ctx, b.source)); err != nil {
		return b, err
	}
	if _, err := r.Store.Attach(r.ctx, snapshots.Attachment{Slot: b.source, Snapshot: snapshot, Platform: platform}); err != nil {
		return b, err
	}
	if err := b.flatten(r.ctx); err != nil {
		return b, err
	}
	if b.host, err = network.Isolated(); err != nil {
		return b, err
	}
	b.pool, err = vmunit.NewPool(r.ctx, vmunit.Config{
		Driver: r.Driver, Supervisor: r.Supervisor, Network: b.host, Files: b, Dir: b.runDir, KernelsDir: filepath.Join(r.DataDir, "kernels"),
	}, nil)
	return b, err
}

func (b *baseline) close() error {
	if b == nil {
		return nil
	}
	if b.pool != nil {
		b.pool.Close()
		b.host.Close()
	}
	return errors.Join(b.store.CloseSlot(context.Background(), b.source), os.RemoveAll(b.dir), os.RemoveAll(b.runDir))
}

// copyParts makes a sparse file of the same size that has some parts of another. A VMM of any user can write to it.
func copyParts(from, to string, parts []byterange.Range) (*os.File, error) {
	in, err := os.Open(from)
	if err != nil {
		return nil, err
	}
	defer in.Close()
	out, err := os.Create(to)
	if err != nil {
		return nil, err
	}
	size, err := in.Seek(0, io.SeekEnd)
	for _, part := range parts {
		if err == nil {
			_, err = io.CopyBuffer(io.NewOffsetWriter(out, part.Offset), io.NewSectionReader(in, part.Offset, part.Size), make([]byte, mib))
		}
	}
	return out, errors.Join(err, out.Truncate(size), out.Chmod(0o666))
}

// copySparse copies a file with its holes, as cp would.
func copySparse(from, to string) (*os.File, error) {
	in, err := os.Open(from)
	if err != nil {
		return nil, err
	}
	defer in.Close()
	var parts []byterange.Range
	var end int64
	for {
		start, err := in.Seek(end, unix.SEEK_DATA)
		if err != nil { // there is no more
			return copyParts(from, to, parts)
		}
		if end, err = in.Seek(start, unix.SEEK_HOLE); err != nil {
			return nil, err
		}
		parts = append(parts, byterange.Range{Offset: start, Size: end - start})
	}
}

func syncAndClose(f *os.File, err error) error {
	if f != nil {
		err = errors.Join(err, f.Sync(), f.Close())
	}
	return err
}

func (b *baseline) flatten(ctx context.Context) error {
	occupied, err := b.store.Occupied(ctx, b.source)
	if err != nil {
		return err
	}
	occupied["state"] = []byterange.Range{{Size: 16 * mib}}
	source, _ := b.store.SlotDirs(b.source)
	for _, name := range []string{"memory", "disk", "state"} {
		if err := syncAndClose(copyParts(filepath.Join(source, name), filepath.Join(b.dir, name), occupied[name])); err != nil {
			return err
		}
	}
	return cache(filepath.Join(b.dir, "memory"))
}

func cache(path string) error {
	memory, err := os.Open(path)
	if err != nil {
		return err
	}
	defer memory.Close()
	_, err = io.Copy(io.Discard, memory) // its holes too
	return err
}

// OpenSlot implements vmunit.Files.
func (b *baseline) OpenSlot(_ context.Context, name string) error {
	dir, _ := b.SlotDirs(name)
	errs := []error{os.Mkdir(dir, 0o755), os.Chmod(dir, 0o755), syncAndClose(copySparse(filepath.Join(b.dir, "disk"), filepath.Join(dir, "disk")))}
	errs = append(errs, os.Link(filepath.Join(b.dir, "state"), filepath.Join(dir, "state")))
	// By default each VM gets a new memory file, as after a real pause. An emulated host keeps its translations of the code in a file that it has run before.
	first := filepath.Join(b.dir, "memory")
	memory := filepath.Join(dir, "memory")
	if b.oneFile {
		errs = append(errs, os.Link(first, memory))
	} else {
		errs = append(errs, syncAndClose(copySparse(first, memory)), cache(memory))
	}
	for _, file := range []string{"memory.out", "state.out", "console"} {
		errs = append(errs, os.WriteFile(filepath.Join(dir, file), nil, 0o666), os.Chmod(filepath.Join(dir, file), 0o666))
	}
	return errors.Join(errs...)
}

// CloseSlot implements vmunit.Files.
func (b *baseline) CloseSlot(_ context.Context, name string) error {
	return os.RemoveAll(filepath.Join(b.dir, name))
}

// SlotDirs implements vmunit.Files.
func (b *baseline) SlotDirs(name string) (vm, images string) {
	_, images = b.store.SlotDirs(b.source)
	return filepath.Join(b.dir, name), images
}

// Console implements vmunit.Files.
func (b *baseline) Console(_ context.Context, name string) (string, error) {
	text, _ := os.ReadFile(filepath.Join(b.dir, name, "console"))
	return string(text), nil
}

// spawn times the start of a bare Firecracker until its socket answers. QEMU's start is part of its load.
func (b *baseline) spawn(ctx context.Context) (time.Duration, error) {
	identity, program, err := b.driver.Probe(ctx)
	if err != nil || identity.Emulated {
		return 0, err
	}
	socket := filepath.Join(b.runDir, "spawn.sock")
	defer os.Remove(socket)
	cmd := exec.CommandContext(ctx, program.Path, "--api-sock", socket)
	began := time.Now()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	defer func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}()
	for ; time.Since(began) < time.Minute; time.Sleep(200 * time.Microsecond) {
		if _, err = vmunit.ListenerPID(ctx, socket); err == nil {
			break
		}
	}
	return time.Since(began), err
}

func (b *baseline) sample(ctx context.Context, report *Report, name string, pause bool) error {
	b.oneFile = name == sharedStart
	spawn, err := b.spawn(ctx)
	if err != nil {
		return err
	}
	slot, err := b.pool.Claim(ctx, b.size, "")
	if err != nil {
		return err
	}
	defer func() { slot.Kill(); <-slot.Released() }()
	if err := slot.Assign(ctx, "agentenv baseline", func() error { return nil }); err != nil {
		return err
	}
	agent := guest.NewClient(slot.Dial)
	began := time.Now()
	if err = slot.Load(ctx, b.size); err == nil {
		err = agent.Wake(ctx, guest.Wake{})
	}
	if err != nil {
		return slot.Explain(err)
	}
	start := spawn + time.Since(began)
	output, err := shell(ctx, agent.Processes(), ":")
	report.addTime(name, start)
	report.addTime(name+toOutput, start+output)
	if err != nil || !pause {
		return err
	}
	began = time.Now()
	if err := b.save(ctx, slot); err != nil {
		return slot.Explain(err)
	}
	saving := time.Since(began)
	report.addTime(barePause, saving)
	report.addTime("baseline: both, as a fork of 1"+toOutput, saving+start+output)
	return nil
}

// save leaves all of the VM on disk, as a pause does.
func (b *baseline) save(ctx context.Context, slot *vmunit.Slot) error {
	if err := slot.Pause(ctx); err != nil {
		return err
	}
	dir, _ := b.SlotDirs(slot.Name)
	err := saveWhole(ctx, slot, dir)
	return errors.Join(err, syncAndClose(copySparse(filepath.Join(dir, "disk"), filepath.Join(dir, "disk.copy"))))
}

// saveWhole writes and syncs all of a paused VM's memory, in the VMM's ordinary way.
func saveWhole(ctx context.Context, slot *vmunit.Slot, dir string) error {
	qemu, ok := slot.VMM.(interface {
		SaveWhole(context.Context, *os.File) error
	})
	if !ok {
		return slot.Save(ctx, true) // Firecracker syncs by itself
	}
	out, err := os.Create(filepath.Join(dir, "whole"))
	if err != nil {
		return err
	}
	return syncAndClose(out, qemu.SaveWhole(ctx, out))
}
