package vmunit_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
	"agentenv/internal/settings"
	"agentenv/internal/testkit/fakevm"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/firecracker"
	"agentenv/vmunit/network"
	"agentenv/vmunit/qemu"
)

// TestMain moves the tests into a network namespace of their own, apart from the server whose store they borrow.
func TestMain(m *testing.M) {
	const mark = "CONFORMANCE_IN_NAMESPACE"
	if os.Getenv(mark) != "" || os.Getenv("AGENTENV_PREPARED") == "" {
		os.Exit(m.Run())
	}
	unshare, err := exec.LookPath("unshare")
	if err == nil {
		err = syscall.Exec(unshare, append([]string{"unshare", "--net"}, os.Args...), append(os.Environ(), mark+"=1"))
	}
	panic(err)
}

// rig runs VMs on one driver.
type rig struct {
	t        *testing.T
	store    engine.Store
	slots    engine.Slots
	engine   *engine.Engine
	platform snapshots.Platform
	scripts  scripts

	formatDisk func(ctx context.Context, path string, sizeMiB int) error
	// restart does what a new server process does with the VMs, of which it keeps some.
	restart func(keep ...string)
	killAll func()

	// These are set for a real driver.
	config vmunit.Config
	pool   *vmunit.Pool
	client *snapshots.Client
}

// scripts are what the suite has a guest do.
type scripts struct {
	// put stores the word in $WORD in the guest's memory and, past its cache, on its disk.
	put string
	// read prints the words in memory, a slash, and those on the disk.
	read   string
	reboot string
	// check must succeed after a boot.
	check string
}

var linuxScripts = scripts{
	put:    "echo $WORD >>/dev/shm/words; dd if=/dev/shm/words of=/words bs=4k conv=sync oflag=direct",
	read:   `cat /dev/shm/words; echo /; dd if=/words bs=4k iflag=direct status=none | tr -d '\0'`,
	reboot: "echo b >/proc/sysrq-trigger",
	check:  `test "$(nproc) $(cat /sys/block/vd?/ro | xargs)" = "2 1 0 1"`, // the CPUs, and the drives' read-only flags
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func (r *rig) check(err error) {
	r.t.Helper()
	must(0, err)(r.t)
}

func newRig(t *testing.T, driver func(agentenv string) vmunit.Driver) *rig {
	if os.Getenv("AGENTENV_PREPARED") == "" {
		t.Skip("this needs the kernel and store of a server; run it through scripts/with-server, as make test does")
	}
	s, agentenv := must(settings.Load(""))(t), must(exec.LookPath("agentenv"))(t)
	r := &rig{t: t, client: snapshots.NewClient(s.Socket("store"), s.RunDir), scripts: linuxScripts, formatDisk: engine.FormatDisk}
	r.restart = func(keep ...string) { r.pool.Close(); r.openPool(keep...) }
	r.killAll = func() { r.pool.KillAll("the step is over") }
	for _, m := range must(r.client.Inventory(t.Context()))(t).Snapshots {
		if m.Image != "" {
			r.platform = snapshots.Platform{VCPUs: 2, MemoryMiB: 256, DiskMiB: 256, Kernel: m.Kernel, Image: m.Image, Modules: m.Modules}
		}
	}
	// The server would collect our snapshots, which none of its records hold.
	server := must(vmunit.ListenerPID(t.Context(), s.Socket("admin")))(t)
	r.check(syscall.Kill(server, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(server, syscall.SIGCONT) })

	supervisor := vmunit.NewPlain(agentenv, "jail")
	if s.Supervisor == "systemd" {
		supervisor = must(vmunit.NewSystemd(s.ServiceName("store")))(t)
	}
	r.config = vmunit.Config{
		Driver: driver(agentenv), Supervisor: supervisor, Files: r.client, Dir: s.Run("test-slots"), KernelsDir: s.Data("kernels"), Idle: 1,
	}
	r.openPool()
	t.Cleanup(func() {
		r.pool.KillAll("the test is over")
		r.pool.Close()
		supervisor.Close()
	})
	return r
}

func (r *rig) openPool(keep ...string) {
	r.config.Network = must(network.NewHost(network.Config{Subnet: netip.MustParsePrefix("10.214.0.0/24")}))(r.t)
	r.pool = must(vmunit.NewPool(context.Background(), r.config, keep))(r.t)
	r.use(engine.Pool{Pool: r.pool}, r.client)
}

func (r *rig) use(slots engine.Slots, store engine.Store) {
	r.slots, r.store = slots, store
	r.engine = engine.New(engine.Config{Slots: slots, Store: store, GuestTimeout: 5 * time.Minute})
}

// newFakeRig has the VMs that the fast tests run on, which are of use only as long as they behave like real ones.
func newFakeRig(t *testing.T) *rig {
	host := fakevm.NewHost(t.TempDir(), nil)
	r := &rig{t: t, platform: snapshots.Platform{VCPUs: 2, MemoryMiB: 256}, killAll: func() { host.Connect(nil) }, scripts: scripts{
		put: "echo $WORD >>/dev/shm/words; echo $WORD >>/words; sync", read: "cat /dev/shm/words; echo /; cat /words", reboot: "reboot",
	}}
	r.restart = func(keep ...string) {
		process := host.Connect(keep)
		r.formatDisk = process.FormatDisk
		r.use(process.Slots(), process.Store())
	}
	r.restart()
	return r
}

func (r *rig) run(agent *guest.Client, script string) string {
	r.t.Helper()
	var out strings.Builder
	end := must(agent.Processes().Run(r.t.Context(), envd.Command{Cmd: "sh", Args: []string{"-ec", script}}, "root", &out, &out))(r.t)
	if end.ExitCode != 0 {
		r.t.Fatalf("%s: %s: %s", script, end.Status, out.String())
	}
	return strings.Join(strings.Fields(out.String()), " ")
}

// put stores a word in the guest's memory and, past its cache, on its disk.
func (r *rig) put(vm *engine.VM, word string) {
	r.t.Helper()
	r.run(guest.NewClient(vm.Dial), strings.ReplaceAll(r.scripts.put, "$WORD", word))
}

func (r *rig) expect(dial guest.Dialer, words string) {
	r.t.Helper()
	got := r.run(guest.NewClient(dial), r.scripts.read)
	if want := words + " / " + words; got != want {
		r.t.Fatalf("the guest's memory and disk hold %q, want %q", got, want)
	}
}

func (r *rig) capture(vm *engine.VM) string {
	r.t.Helper()
	id := ids.New()
	_, err := vm.Capture(r.t.Context(), engine.CaptureOptions{Snapshot: id})
	r.check(errors.Join(err, vm.Continue(r.t.Context())))
	return id
}

func (r *rig) restore(snapshot string) *engine.VM {
	r.t.Helper()
	return must(r.engine.Restore(r.t.Context(), engine.RestoreOptions{Description: "agentenv test", Snapshot: snapshot}))(r.t)
}

func (r *rig) boot() *engine.VM {
	ctx, id := r.t.Context(), r.platform.Kernel
	vm := must(r.engine.Boot(ctx, "agentenv test", r.platform,
		vmunit.Kernel{Image: filepath.Join(id, kernel.ImageFile), Initramfs: filepath.Join(id, kernel.InitramfsFile)}))(r.t)
	r.check(r.formatDisk(ctx, r.store.DiskPath(vm.Name()), 256))
	r.check(guest.NewClient(vm.Dial).Mount(ctx, guest.Mount{}))
	return vm
}

// TestConformance is what every driver must do.
func TestConformance(t *testing.T) {
	t.Run("fake", func(t *testing.T) { conform(newFakeRig(t)) })
	t.Run("qemu", func(t *testing.T) {
		r := newRig(t, func(agentenv string) vmunit.Driver { return qemu.NewDriver(agentenv, "launch-qemu") })
		r.scripts.check += "; ! grep -qw cx16 /proc/cpuinfo || exit 1" // a kernel that uses it panics now and then
		conform(r)
	})
	t.Run("firecracker", func(t *testing.T) {
		binary := os.Getenv("FIRECRACKER_BIN")
		if binary == "" {
			t.Skip("FIRECRACKER_BIN does not name a Firecracker binary")
		}
		if err := firecracker.CheckKVM(); err != nil {
			t.Skipf("no usable KVM, so use make test-lab: %v", err)
		}
		conform(newRig(t, func(string) vmunit.Driver { return firecracker.NewDriver(must(filepath.Abs(binary))(t), "") }))
	})
}

func conform(r *rig) {
	suite, ctx := r.t, r.t.Context()
	source := r.boot()
	r.run(guest.NewClient(source.Dial), r.scripts.check)
	r.put(source, "booted")
	first := r.capture(source)
	r.put(source, "then")
	second := r.capture(source)
	source.Kill()

	step := func(name string, test func(t *testing.T)) {
		suite.Run(name, func(t *testing.T) {
			r.t = t
			test(t)
			r.killAll()
		})
	}
	step("each capture holds its own moment", func(*testing.T) {
		r.expect(r.restore(first).Dial, "booted")
		r.expect(r.restore(second).Dial, "booted then")
	})
	step("copies diverge, and their captures stack", func(*testing.T) {
		left, right := r.restore(second), r.restore(second)
		r.put(left, "left")
		r.put(right, "right")
		r.expect(r.restore(r.capture(left)).Dial, "booted then left")
		r.expect(right.Dial, "booted then right")
	})
	step("paused relatives keep their own memory, and on Firecracker map one file", func(t *testing.T) {
		vms, words := []*engine.VM{r.restore(second), r.restore(second)}, []string{"booted then", "booted then"}
		for generation := range 2 {
			var files []os.FileInfo
			for i, vm := range vms {
				word, id := fmt.Sprint("word", i, generation), ids.New()
				r.put(vm, word)
				must(vm.Capture(ctx, engine.CaptureOptions{Snapshot: id, Pausing: true}))(t)
				vm.Kill()
				vms[i], words[i] = r.restore(id), words[i]+" "+word
				r.expect(vms[i].Dial, words[i])
				if r.pool != nil {
					dir, _ := r.client.SlotDirs(vms[i].Name())
					files = append(files, must(os.Stat(filepath.Join(dir, "memory")))(t))
				}
			}
			if r.pool == nil { // a fake VM maps no file
				continue
			}
			if shared := os.SameFile(files[0], files[1]); shared == must(r.pool.Probe(ctx))(t).Emulated {
				t.Errorf("after pause %d they map one file: %v", generation+1, shared)
			}
		}
	})
	step("a lost diff is made good by a full capture", func(t *testing.T) {
		vm := r.restore(second)
		r.put(vm, "lost")
		slot := r.slots.Find(vm.Name())
		r.check(errors.Join(slot.Pause(ctx), slot.Pause(ctx)))
		must(r.store.BeginCapture(ctx, snapshots.Begin{Slot: slot.Name()}))(t)
		r.check(errors.Join(slot.Save(ctx, false), r.store.AbortCapture(ctx, slot.Name()), slot.Resume(ctx), slot.Resume(ctx)))
		r.expect(r.restore(r.capture(vm)).Dial, "booted then lost")
	})
	step("a failed save leaves the VM usable", func(t *testing.T) {
		vm := r.restore(second)
		slot := r.slots.Find(vm.Name())
		r.check(slot.Pause(ctx))
		if slot.Save(ctx, false) == nil {
			t.Error("a save succeeded though the store had no capture open")
		}
		r.check(slot.Resume(ctx))
		r.expect(vm.Dial, "booted then")
	})
	step("a new process adopts the VMs on record and kills the rest", func(t *testing.T) {
		kept, orphan := r.restore(first), r.restore(first)
		r.check(r.slots.Find(kept.Name()).Pause(ctx))
		r.restart(kept.Name())
		if r.slots.Find(orphan.Name()) != nil || r.pool != nil && len(must(os.ReadDir(r.config.Dir))(t)) != 1 {
			t.Fatalf("there are other slots than %s", kept.Name())
		}
		slot := r.slots.Find(kept.Name())
		r.check(slot.Resume(ctx))
		r.expect(slot.Dial, "booted")
	})
	step("the end of a VM is seen, and its slot released", func(t *testing.T) {
		vm := r.restore(first)
		reboot := envd.Command{Cmd: "sh", Args: []string{"-c", r.scripts.reboot}}
		if _, err := guest.NewClient(vm.Dial).Processes().Run(ctx, reboot, "root", os.Stderr, os.Stderr); err == nil {
			t.Error("the stream of a VM that ended was not broken")
		}
		<-vm.Released()
		_, stillThere := must(r.store.Inventory(ctx))(t).Slots[vm.Name()]
		if _, err := vm.Dial(ctx, guest.EnvdPort); !errors.Is(err, vmunit.ErrStopped) || stillThere {
			t.Errorf("Dial = %v; still in the store: %v", err, stillThere)
		}
	})
	step("a snapshot that cannot be loaded is an error", func(t *testing.T) {
		slot := must(r.slots.Claim(ctx, vmunit.Size{VCPUs: 1, MemoryMiB: 256}, ""))(t)
		must(r.store.Attach(ctx, snapshots.Attachment{Slot: slot.Name(), Platform: r.platform, WriteOpens: true}))(t)
		if slot.Load(ctx, vmunit.Size{VCPUs: 1, MemoryMiB: 256}) == nil {
			t.Error("an empty state was loaded")
		}
	})
	step("a slot that was starting when the store ended is not handed out", func(t *testing.T) {
		if r.pool == nil {
			t.Skip("fake VMs have no pool of slots")
		}
		r.pool.Close()
		r.config.Idle = 0
		r.config.Files = afterOpening{r.client, sync.OnceFunc(func() { r.pool.KillAll(vmunit.StoreEnded) })}
		r.openPool()
		_, err := r.pool.Claim(ctx, vmunit.Size{VCPUs: 1, MemoryMiB: 256}, "")
		if !errors.Is(err, localrpc.ErrUnavailable) || !strings.Contains(err.Error(), vmunit.StoreEnded) {
			t.Errorf("Claim = %v", err)
		}
		r.expect(r.restore(first).Dial, "booted")
	})
}

// afterOpening calls then between a slot's opening in the store and the start of its VMM.
type afterOpening struct {
	vmunit.Files
	then func()
}

func (f afterOpening) OpenSlot(ctx context.Context, name string) error {
	defer f.then()
	return f.Files.OpenSlot(ctx, name)
}
