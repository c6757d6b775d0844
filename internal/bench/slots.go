package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/admission"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// FewSlots is the number with which many are compared.
const FewSlots = 10

var slotSize = vmunit.Size{VCPUs: 1, MemoryMiB: 256}

// AddSlots starts more idle VMMs, and stops short of using up the host's memory.
func AddSlots(ctx context.Context, pool *vmunit.Pool, count int) (names []string, err error) {
	const leastFreeMiB = 1024
	names = make([]string, count)
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(2 * runtime.NumCPU())
	for i := range names {
		g.Go(func() error {
			if free := (admission.LocalHost{}).Memory().AvailableMiB; free < leastFreeMiB {
				return fmt.Errorf("%w: %d MiB are left", errLowMemory, free)
			}
			slot, err := pool.Claim(ctx, slotSize, "")
			if err == nil {
				names[i] = slot.Name
			}
			return err
		})
	}
	return names, g.Wait()
}

var errLowMemory = errors.New("the host has too little memory for more slots")

// TimeSlot makes one more slot and ends it.
func TimeSlot(ctx context.Context, pool *vmunit.Pool) (making, ending time.Duration, err error) {
	began := time.Now()
	slot, err := pool.Claim(ctx, slotSize, "")
	if err != nil {
		return 0, 0, err
	}
	making = time.Since(began)
	began = time.Now()
	slot.Kill()
	<-slot.Released()
	// systemd goes on until it has unloaded the unit. Asking it would add to that work.
	for unit := filepath.Join("/run/systemd/transient", vmunit.UnitName(slot.Name)); time.Since(began) < time.Minute; time.Sleep(time.Millisecond) {
		if _, err := os.Stat(unit); errors.Is(err, os.ErrNotExist) {
			return making, time.Since(began), nil
		}
	}
	return 0, 0, fmt.Errorf("the unit of the slot %s stays loaded", slot.Name)
}

// measureSlots times the making and ending of a slot beside few and beside many. It has a pool of its own, under the server's kind of supervisor.
func measureSlots(t *steps) error {
	r := t.runner
	host, err := network.Isolated()
	if err != nil {
		return err
	}
	defer host.Close()
	dir := filepath.Join(r.RunDir, "bench-slots")
	pool, err := vmunit.NewPool(r.ctx, vmunit.Config{
		Driver: r.Driver, Supervisor: r.ServerSupervisor, Network: host, Files: r.Store, Dir: dir, KernelsDir: filepath.Join(r.DataDir, "kernels"),
	}, nil)
	if err != nil {
		return err
	}
	defer os.Remove(dir)
	defer pool.Close()
	defer pool.KillAll("the benchmark is over")
	var places []int
	for _, wanted := range []int{FewSlots, r.Slots} {
		if _, err := AddSlots(r.ctx, pool, max(0, wanted-1-pool.Usage().Busy)); err != nil && !errors.Is(err, errLowMemory) {
			return err
		}
		place := pool.Usage().Busy + 1
		places = append(places, place)
		_ = t.rounds(2*r.Rounds, func() {
			t.do(func() error {
				making, ending, err := TimeSlot(r.ctx, pool)
				t.report.addTime(fmt.Sprint("making slot ", place), making)
				t.report.addTime(fmt.Sprint("ending slot ", place), ending)
				return err
			})
		})
	}
	for _, verb := range []string{"making slot ", "ending slot "} {
		t.report.compare(fmt.Sprint(verb, places[1]), fmt.Sprint(verb, places[0]))
	}
	return t.err
}
