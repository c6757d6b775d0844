package vmunit_test

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	benchmark "agentenv/internal/bench"
	"agentenv/internal/settings"
	"agentenv/snapshots"
	"agentenv/vmunit"
	"agentenv/vmunit/firecracker"
	"agentenv/vmunit/network"
	"agentenv/vmunit/qemu"
)

// census prints a line for each thing that a slot can hold. The arguments are the run folder and the test's PID.
const census = `
systemctl list-units --all --plain --no-legend 'agentenv-vm-*' | awk '{print "unit", $1}'
find /sys/fs/cgroup -name 'agentenv-vm-*' -printf 'cgroup %p\n'
find /run/systemd/dynamic-uid -type f -printf 'uid %f\n'
find /proc/[0-9]*/ns/net /proc/1/fd /proc/$2/fd -lname 'net:*' -printf 'namespace %l\n' | grep -vF "$(readlink /proc/1/ns/net)" | sort -u
ip -brief link | awk '/^aenv/ {print "link", $1}'
ps -eo uid=,pid= | awk '$1 >= 61184 && $1 <= 65519 {print "process", $2}'
grep -F -e agentenv-vm- -e "$1/slots" /proc/1/mounts | sed 's/^/mount /'
find "$1/slots" -mindepth 1 -maxdepth 1 -printf 'folder %p\n'
find /tmp /var/tmp /run/systemd -name '*agentenv-vm-*' -prune -printf 'file %p\n'
`

// withoutKVM lets Firecracker idle on a host that has no KVM.
type withoutKVM struct{ vmunit.Driver }

func (d withoutKVM) Probe(ctx context.Context) (vmunit.Identity, vmunit.Program, error) {
	identity, program, err := d.Driver.Probe(ctx)
	program.Devices = slices.DeleteFunc(program.Devices, func(path string) bool { return path == "/dev/kvm" })
	return identity, program, err
}

// denseHost is a pool on systemd with a store of its own.
type denseHost struct {
	t        *testing.T
	config   vmunit.Config
	runDir   string
	store    *snapshots.Client
	storePID int
	pool     *vmunit.Pool
	held     []string
}

func newDenseHost(t *testing.T) *denseHost {
	agentenv := must(exec.LookPath("agentenv"))(t)
	s := settings.Settings{DataDir: "/var/lib/density", RunDir: "/run/density"}
	const storeName = "agentenv-store-density"
	supervisor := must(vmunit.NewSystemd(storeName))(t)
	store := must(vmunit.EnsureService(t.Context(), supervisor, vmunit.Service{
		Name: storeName, Description: "agentenv store of a test", Socket: s.Socket("store"),
		Argv: []string{agentenv, "store", s.DataDir, s.RunDir}, Cleanup: []string{agentenv, "unmount", s.RunDir},
	}))(t)
	h := &denseHost{t: t, runDir: s.RunDir, store: snapshots.NewClient(s.Socket("store"), s.RunDir), storePID: store.PID}
	h.config = vmunit.Config{Supervisor: supervisor, Files: h.store, Dir: s.Run("slots"), KernelsDir: s.Data("kernels")}
	if binary := os.Getenv("FIRECRACKER_BIN"); binary != "" {
		h.config.Driver = withoutKVM{firecracker.NewDriver(binary, "")}
	} else {
		t.Log("FIRECRACKER_BIN does not name a Firecracker binary, so the slots hold QEMU's launcher")
		h.config.Driver = qemu.NewDriver(agentenv, "launch-qemu")
	}
	h.openPool()
	t.Cleanup(func() {
		h.pool.KillAll("the test is over")
		h.pool.Close()
		must(0, h.config.Network.RemoveRules())(t)
		store.Signal(unix.SIGTERM)
		<-store.Exited()
		supervisor.Close()
	})
	return h
}

func (h *denseHost) openPool() {
	h.config.Network = must(network.NewHost(network.Config{
		Subnet: netip.MustParsePrefix("10.214.0.0/16"), Resolvers: []netip.Addr{netip.MustParseAddr("203.0.113.53")}, MaxMbit: 1000, MaxConnections: 4096,
	}))(h.t)
	h.pool = must(vmunit.NewPool(context.Background(), h.config, h.held))(h.t)
}

func (h *denseHost) growTo(n int) {
	h.held = append(h.held, must(benchmark.AddSlots(h.t.Context(), h.pool, n-len(h.held)))(h.t)...)
}

var costNames = []string{"making", "ending", "CPU of PID 1", "CPU of the pool", "CPU of the store"}

// costs makes and ends one more slot many times, and returns the p50 of each of costNames.
func (h *denseHost) costs() (p50 []time.Duration) {
	const rounds = 101
	pids := []int{1, os.Getpid(), h.storePID}
	samples := make([][]time.Duration, len(costNames))
	for range rounds {
		var before []time.Duration
		for _, pid := range pids {
			before = append(before, benchmark.CPUTime(pid))
		}
		making, ending, err := benchmark.TimeSlot(h.t.Context(), h.pool)
		must(0, err)(h.t)
		samples[0], samples[1] = append(samples[0], making), append(samples[1], ending)
		for i, pid := range pids {
			samples[2+i] = append(samples[2+i], benchmark.CPUTime(pid)-before[i])
		}
	}
	for _, s := range samples {
		slices.Sort(s)
		p50 = append(p50, s[rounds/2])
	}
	return p50
}

// count returns how many there are of each kind of thing that a slot can hold.
func (h *denseHost) count() map[string]int {
	out := must(exec.CommandContext(h.t.Context(), "sh", "-c", census+"true", "census", h.runDir, strconv.Itoa(os.Getpid())).Output())(h.t)
	counts := map[string]int{}
	for line := range strings.Lines(string(out)) {
		counts[strings.Fields(line)[0]]++
	}
	for range must(h.store.Inventory(h.t.Context()))(h.t).Slots {
		counts["in the store"]++
	}
	return counts
}

// awaitCount waits for as long as the counts still change.
func (h *denseHost) awaitCount(wanted func(map[string]int) bool) {
	h.t.Helper()
	last, changed := "", time.Now()
	for counts := h.count(); !wanted(counts); counts = h.count() {
		if now := fmt.Sprint(counts); now != last {
			last, changed = now, time.Now()
		} else if time.Since(changed) > 30*time.Second {
			h.t.Fatalf("with %d slots the host has %v", len(h.held), counts)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func TestManySlotsAreHeldAndLeaveNothing(t *testing.T) {
	const few = benchmark.FewSlots
	many, _ := strconv.Atoi(os.Getenv("DENSITY_SLOTS"))
	if many < few {
		t.Skip("this needs a throwaway host with systemd; run it through make test-density")
	}
	h := newDenseHost(t)
	timed := func(what string, step func()) {
		began := time.Now()
		step()
		t.Logf("%s: %v", what, time.Since(began).Round(time.Millisecond))
	}
	h.growTo(few - 1)
	early := h.costs()
	timed(fmt.Sprintf("growing to %d slots", many), func() { h.growTo(many - 1) })
	late := h.costs()
	t.Logf("%-18s %10s %10s %6s", "p50 of one slot", fmt.Sprint("at ", few), fmt.Sprint("at ", many), "ratio")
	for i, name := range costNames {
		t.Logf("%-18s %7.2f ms %7.2f ms %6.2f", name, 1e3*early[i].Seconds(), 1e3*late[i].Seconds(), late[i].Seconds()/early[i].Seconds())
	}
	h.growTo(many)

	h.pool.Close()
	timed("adopting them all", h.openPool)
	h.awaitCount(func(counts map[string]int) bool {
		kinds := []string{"unit", "uid", "namespace", "link", "process", "folder", "in the store"}
		return !slices.ContainsFunc(kinds, func(kind string) bool { return counts[kind] != many })
	})
	if busy := h.pool.Usage().Busy; busy != many {
		t.Fatalf("%d of %d slots were adopted", busy, many)
	}

	h.held = nil
	timed("ending them all", func() {
		h.pool.KillAll("the test ends them")
		h.awaitCount(func(counts map[string]int) bool { return len(counts) == 0 })
	})
}
