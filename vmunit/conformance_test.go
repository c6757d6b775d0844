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

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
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

// bench runs VMs on one driver, with the kernel, image and store of the server that scripts/with-server started.
type bench struct {
	t       *testing.T
	config  vmunit.Config
	store   *snapshots.Client
	pool    *vmunit.Pool
	engine  *sandbox.Engine
	machine snapshots.Platform
	// bootCheck is a script that must succeed in a guest of this driver.
	bootCheck string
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

func (b *bench) check(err error) {
	b.t.Helper()
	must(0, err)(b.t)
}

func newBench(t *testing.T, driver func(agentenv string) vmunit.Driver) *bench {
	if os.Getenv("AGENTENV_PREPARED") == "" {
		t.Skip("this needs the kernel and store of a server; run it through scripts/with-server, as make test does")
	}
	s, agentenv := must(settings.Load(""))(t), must(exec.LookPath("agentenv"))(t)
	b := &bench{t: t, store: snapshots.NewClient(s.Socket("store"), s.RunDir)}
	for _, m := range must(b.store.Inventory(t.Context()))(t).Snapshots {
		if m.Image != "" {
			b.machine = snapshots.Platform{VCPUs: 2, MemoryMiB: 256, DiskMiB: 256, Kernel: m.Kernel, Image: m.Image, Modules: m.Modules}
		}
	}
	// The server would collect our snapshots, which none of its records hold.
	server := must(vmunit.ListenerPID(t.Context(), s.Socket("admin")))(t)
	b.check(syscall.Kill(server, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(server, syscall.SIGCONT) })

	supervisor := vmunit.NewPlain(agentenv, "jail")
	if s.Supervisor == "systemd" {
		supervisor = must(vmunit.NewSystemd(s.ServiceName("store")))(t)
	}
	b.config = vmunit.Config{
		Driver: driver(agentenv), Supervisor: supervisor, Files: b.store, Dir: s.Run("test-slots"), KernelsDir: s.Data("kernels"), Idle: 1,
	}
	b.openPool()
	t.Cleanup(func() {
		b.pool.KillAll("the test is over")
		b.pool.Close()
		supervisor.Close()
	})
	return b
}

func (b *bench) openPool(keep ...string) {
	b.config.Network = must(network.NewHost(network.Config{Subnet: netip.MustParsePrefix("10.214.0.0/24")}))(b.t)
	b.pool = must(vmunit.NewPool(context.Background(), b.config, keep))(b.t)
	b.engine = sandbox.NewEngine(b.pool, b.store, 5*time.Minute)
}

func (b *bench) run(agent *guest.Client, script string) string {
	b.t.Helper()
	var out strings.Builder
	end := must(agent.Processes().Run(b.t.Context(), envd.Command{Cmd: "sh", Args: []string{"-ec", script}}, "root", &out, &out))(b.t)
	if end.ExitCode != 0 {
		b.t.Fatalf("%s: %s: %s", script, end.Status, out.String())
	}
	return strings.Join(strings.Fields(out.String()), " ")
}

// put stores a word in the guest's memory and, past its cache, on its disk.
func (b *bench) put(vm *sandbox.VM, word string) {
	b.t.Helper()
	b.run(guest.NewClient(vm.Dial), fmt.Sprintf("echo %s >>/dev/shm/words; dd if=/dev/shm/words of=/words bs=4k conv=sync oflag=direct", word))
}

func (b *bench) expect(dial guest.Dialer, words string) {
	b.t.Helper()
	got := b.run(guest.NewClient(dial), `cat /dev/shm/words; echo /; dd if=/words bs=4k iflag=direct status=none | tr -d '\0'`)
	if want := words + " / " + words; got != want {
		b.t.Fatalf("the guest's memory and disk hold %q, want %q", got, want)
	}
}

func (b *bench) capture(vm *sandbox.VM) string {
	b.t.Helper()
	id := ids.New()
	_, err := vm.Capture(b.t.Context(), sandbox.Capture{Snapshot: id})
	b.check(errors.Join(err, vm.Continue(b.t.Context())))
	return id
}

func (b *bench) restore(snapshot string) *sandbox.VM {
	b.t.Helper()
	return must(b.engine.Restore(b.t.Context(), sandbox.Launch{Description: "agentenv test", Snapshot: snapshot}))(b.t)
}

func (b *bench) boot() *sandbox.VM {
	ctx, id := b.t.Context(), b.machine.Kernel
	vm := must(b.engine.Boot(ctx, "agentenv test", b.machine,
		vmunit.Kernel{Image: filepath.Join(id, kernel.ImageFile), Initramfs: filepath.Join(id, kernel.InitramfsFile)}))(b.t)
	b.check(exec.CommandContext(ctx, "mkfs.ext4", "-qF", "-E", "nodiscard,lazy_journal_init=1", vm.DiskPath(), "256M").Run())
	b.check(guest.NewClient(vm.Dial).Mount(ctx, guest.Root{}))
	return vm
}

// TestConformance is what every driver must do.
func TestConformance(t *testing.T) {
	t.Run("qemu", func(t *testing.T) {
		b := newBench(t, func(agentenv string) vmunit.Driver { return qemu.NewDriver(agentenv, "launch-qemu") })
		b.bootCheck = "! grep -qw cx16 /proc/cpuinfo || exit 1" // a kernel that uses it panics now and then
		conform(b)
	})
	t.Run("firecracker", func(t *testing.T) {
		binary := os.Getenv("FIRECRACKER_BIN")
		if binary == "" {
			t.Skip("FIRECRACKER_BIN does not name a Firecracker binary")
		}
		if err := firecracker.CheckKVM(); err != nil {
			t.Skipf("no usable KVM, so use make test-lab: %v", err)
		}
		conform(newBench(t, func(string) vmunit.Driver { return firecracker.NewDriver(must(filepath.Abs(binary))(t), "") }))
	})
}

func conform(b *bench) {
	suite, ctx := b.t, b.t.Context()
	source := b.boot()
	if got := b.run(guest.NewClient(source.Dial), "nproc; cat /sys/block/vd?/ro"); got != "2 1 0 1" {
		suite.Fatalf("the CPUs and the drives' read-only flags are %q", got)
	}
	b.run(guest.NewClient(source.Dial), b.bootCheck)
	b.put(source, "booted")
	first := b.capture(source)
	b.put(source, "then")
	second := b.capture(source)
	source.Kill()

	step := func(name string, test func(t *testing.T)) {
		suite.Run(name, func(t *testing.T) {
			b.t = t
			test(t)
			b.pool.KillAll("the step is over")
		})
	}
	step("each capture holds its own moment", func(*testing.T) {
		b.expect(b.restore(first).Dial, "booted")
		b.expect(b.restore(second).Dial, "booted then")
	})
	step("copies diverge, and their captures stack", func(*testing.T) {
		left, right := b.restore(second), b.restore(second)
		b.put(left, "left")
		b.put(right, "right")
		b.expect(b.restore(b.capture(left)).Dial, "booted then left")
		b.expect(right.Dial, "booted then right")
	})
	step("paused relatives keep their own memory, and on Firecracker map one file", func(t *testing.T) {
		vms, words := []*sandbox.VM{b.restore(second), b.restore(second)}, []string{"booted then", "booted then"}
		for generation := range 2 {
			var files []os.FileInfo
			for i, vm := range vms {
				word, id := fmt.Sprint("word", i, generation), ids.New()
				b.put(vm, word)
				must(vm.Capture(ctx, sandbox.Capture{Snapshot: id, Pausing: true}))(t)
				vm.Kill()
				vms[i], words[i] = b.restore(id), words[i]+" "+word
				b.expect(vms[i].Dial, words[i])
				dir, _ := b.store.SlotDirs(vms[i].Name())
				files = append(files, must(os.Stat(filepath.Join(dir, "memory")))(t))
			}
			if shared := os.SameFile(files[0], files[1]); shared == must(b.pool.Probe(ctx))(t).Emulated {
				t.Errorf("after pause %d they map one file: %v", generation+1, shared)
			}
		}
	})
	step("a lost diff is made good by a full capture", func(t *testing.T) {
		vm := b.restore(second)
		b.put(vm, "lost")
		slot := b.pool.Find(vm.Name())
		b.check(errors.Join(slot.Pause(ctx), slot.Pause(ctx)))
		must(b.store.BeginCapture(ctx, snapshots.Begin{Slot: slot.Name}))(t)
		b.check(errors.Join(slot.Save(ctx, false), b.store.AbortCapture(ctx, slot.Name), slot.Resume(ctx), slot.Resume(ctx)))
		b.expect(b.restore(b.capture(vm)).Dial, "booted then lost")
	})
	step("a failed save leaves the VM usable", func(t *testing.T) {
		vm := b.restore(second)
		slot := b.pool.Find(vm.Name())
		b.check(slot.Pause(ctx))
		if slot.Save(ctx, false) == nil {
			t.Error("a save succeeded though the store had no capture open")
		}
		b.check(slot.Resume(ctx))
		b.expect(vm.Dial, "booted then")
	})
	step("a new process adopts the VMs on record and kills the rest", func(t *testing.T) {
		kept, orphan := b.restore(first), b.restore(first)
		b.check(b.pool.Find(kept.Name()).Pause(ctx))
		b.pool.Close()
		b.openPool(kept.Name())
		if left := must(os.ReadDir(b.config.Dir))(t); len(left) != 1 || b.pool.Find(orphan.Name()) != nil {
			t.Fatalf("the slots are %v, want only %s", left, kept.Name())
		}
		slot := b.pool.Find(kept.Name())
		b.check(slot.Resume(ctx))
		b.expect(slot.Dial, "booted")
	})
	step("the end of a VM is seen, and its slot released", func(t *testing.T) {
		vm := b.restore(first)
		reboot := envd.Command{Cmd: "sh", Args: []string{"-c", "echo b >/proc/sysrq-trigger"}}
		if _, err := guest.NewClient(vm.Dial).Processes().Run(ctx, reboot, "root", os.Stderr, os.Stderr); err == nil {
			t.Error("the stream of a VM that ended was not broken")
		}
		<-vm.Released()
		_, stillThere := must(b.store.Inventory(ctx))(t).Slots[vm.Name()]
		if _, err := vm.Dial(ctx, guest.EnvdPort); !errors.Is(err, vmunit.ErrStopped) || stillThere {
			t.Errorf("Dial = %v; still in the store: %v", err, stillThere)
		}
	})
	step("a snapshot that cannot be loaded is an error", func(t *testing.T) {
		slot := must(b.pool.Claim(ctx, vmunit.Size{VCPUs: 1, MemoryMiB: 256}, ""))(t)
		must(b.store.Attach(ctx, snapshots.Attachment{Slot: slot.Name, Platform: b.machine, WriteOpens: true}))(t)
		if slot.Load(ctx, vmunit.Size{VCPUs: 1, MemoryMiB: 256}) == nil {
			t.Error("an empty state was loaded")
		}
	})
	step("a slot that was starting when the store ended is not handed out", func(t *testing.T) {
		b.pool.Close()
		b.config.Idle = 0
		b.config.Files = afterOpening{b.store, sync.OnceFunc(func() { b.pool.KillAll(vmunit.StoreEnded) })}
		b.openPool()
		_, err := b.pool.Claim(ctx, vmunit.Size{VCPUs: 1, MemoryMiB: 256}, "")
		if !errors.Is(err, localrpc.ErrUnavailable) || !strings.Contains(err.Error(), vmunit.StoreEnded) {
			t.Errorf("Claim = %v", err)
		}
		b.expect(b.restore(first).Dial, "booted")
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
