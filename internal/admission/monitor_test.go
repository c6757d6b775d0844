package admission

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"agentenv/internal/byterange"
	"agentenv/vmunit"
)

// machine is a host of 16 GiB, whose floor is 1 GiB, with guests that only count their memory.
type machine struct {
	*Monitor
	mu                 sync.Mutex
	othersMiB, swapMiB int
	guests             []*fakeGuest
	evicted            []string
}

type fakeGuest struct {
	*machine
	team           string
	live, swapped  int64
	freed          byterange.Set
	busy           bool
	usedAt, bornAt time.Time
	cpu            time.Duration
	stops, weight  int
}

func (m *machine) locked(fn func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fn()
}

func (m *machine) Memory() Memory {
	m.mu.Lock()
	defer m.mu.Unlock()
	memory := Memory{TotalMiB: 16 << 10, AvailableMiB: 16<<10 - m.othersMiB}
	for _, g := range m.guests {
		memory.AvailableMiB -= int((g.live + g.freed.Bytes()) >> 20)
	}
	return memory
}

func (m *machine) Swap() (swap Swap) {
	m.locked(func() { swap = Swap{m.swapMiB, m.swapMiB} })
	return swap
}

func (*machine) Disk() (Disk, error)                   { return Disk{}, errors.ErrUnsupported }
func (*machine) Evicted() []string                     { return nil }
func (*machine) Readmit(context.Context, string) error { return ErrFull }

func (m *machine) Candidates() (list []Candidate) {
	m.locked(func() {
		for _, g := range m.guests {
			list = append(list, Candidate{g.team, g.live})
		}
	})
	return list
}

func (m *machine) Evict(_ context.Context, id string, _ func()) error {
	m.locked(func() { m.evicted, m.othersMiB = append(m.evicted, id), 0 })
	return nil
}

func (m *machine) add(team string, liveMiB int64, busy bool) *fakeGuest {
	g := &fakeGuest{machine: m, team: team, live: liveMiB << 20, busy: busy, bornAt: time.Now(), weight: vmunit.DefaultCPUWeight}
	m.locked(func() { m.guests = append(m.guests, g) })
	return g
}

func (g *fakeGuest) free(offsetMiB, sizeMiB int64) {
	g.locked(func() {
		g.freed = byterange.Set{{Offset: offsetMiB << 20, Size: sizeMiB << 20}}
		g.cpu += 2 * minScanCPU
	})
}

func (g *fakeGuest) Team() string { return g.team }

func (g *fakeGuest) UsedAt() (at time.Time) {
	g.locked(func() { at = g.usedAt })
	return at
}

func (g *fakeGuest) Cost() (c vmunit.Cost) {
	g.locked(func() {
		c = vmunit.Cost{PrivateBytes: g.live + g.freed.Bytes(), SwappedBytes: g.swapped, CPU: g.cpu}
		if g.busy { // and starved, which must not make it look idle
			c.Waited = time.Since(g.bornAt)
		}
	})
	return c
}

func (g *fakeGuest) Freed(context.Context) (freed byterange.Set, _ error) {
	g.locked(func() { freed = g.freed })
	return freed, nil
}

func (g *fakeGuest) Release(_ context.Context, pages byterange.Set) error {
	g.locked(func() { g.freed, g.stops = g.freed.Subtract(pages), g.stops+1 })
	return nil
}

func (g *fakeGuest) Sleep(ctx context.Context) error {
	select {
	case <-time.After(2 * time.Second):
		g.locked(func() { g.live, g.swapped = 0, g.swapped+g.live })
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (g *fakeGuest) SetCPUWeight(_ context.Context, weight int) error {
	g.locked(func() { g.weight = weight })
	return nil
}

func onMachine(t *testing.T, sleepAfter time.Duration, test func(*testing.T, *machine)) {
	synctest.Test(t, func(t *testing.T) {
		m := &machine{swapMiB: 8 << 10}
		m.Monitor = NewMonitor(MonitorConfig{Host: m, Reclaim: true, SleepAfter: sleepAfter, Guests: func() (all []Guest) {
			m.locked(func() {
				for _, g := range m.guests {
					all = append(all, g)
				}
			})
			return all
		}})
		go m.Run(t.Context(), func() { New(Config{Host: m}).RelievePressure(t.Context(), m.Monitor, m) })
		synctest.Wait()
		test(t, m)
	})
}

// after lets time pass, and then fails unless a condition holds.
func (m *machine) after(t *testing.T, d time.Duration, what string, holds func() bool) {
	t.Helper()
	time.Sleep(d)
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !holds() {
		t.Fatalf("it is not so that %s", what)
	}
}

func TestOnlyMemoryThatStaysFreeIsTakenBack(t *testing.T) {
	onMachine(t, 0, func(t *testing.T, m *machine) {
		g := m.add("a", 10, false)
		for i := range int64(6) {
			g.free(100*i, 100)
			g.locked(func() { g.usedAt = time.Now() })
			m.after(t, scanInterval, "a guest that reuses its pages is never stopped", func() bool { return g.stops == 0 })
		}
		g.free(1000, 600)
		m.after(t, 3*scanInterval, "all is back, in short stops", func() bool { return g.freed == nil && g.stops == 3 })
		time.Sleep(time.Hour)
		g.free(0, 100)
		m.after(t, idleScanInterval+2*scanInterval, "what a guest frees while it seems idle comes back too", func() bool { return g.freed == nil })
	})
}

func TestUnderPressureFreedMemoryGoesFirstThenIdleGuestsSleepAndOnlyThenIsOnePaused(t *testing.T) {
	onMachine(t, 0, func(t *testing.T, m *machine) {
		busy, large, small := m.add("busy", 4000, true), m.add("large", 3000, false), m.add("small", 100, false)
		m.after(t, time.Minute, "nothing sleeps while there is room", func() bool { return large.swapped == 0 })
		busy.free(0, 9000)
		m.after(t, 2*time.Second, "the freed memory is enough", func() bool { return busy.freed == nil && large.swapped == 0 })
		m.locked(func() { m.othersMiB = 9000 })
		m.after(t, 5*time.Second, "only the largest idle guest sleeps", func() bool {
			return large.swapped > 0 && small.swapped+busy.swapped == 0 && m.evicted == nil
		})
		m.locked(func() { m.othersMiB = 12200 })
		m.after(t, 5*time.Second, "the busy one is paused at last", func() bool { return len(m.evicted) == 1 && m.evicted[0] == "busy" })
	})
}

func TestASmallGuestIsLeftAlone(t *testing.T) {
	onMachine(t, 0, func(t *testing.T, m *machine) {
		g := m.add("a", 10, false)
		g.free(0, 30)
		m.after(t, time.Hour, "it is never stopped", func() bool { return g.stops == 0 })
	})
}

func TestWithoutSwapPressurePausesAtOnce(t *testing.T) {
	onMachine(t, 0, func(t *testing.T, m *machine) {
		m.locked(func() { m.swapMiB = 0 })
		idle := m.add("idle", 3000, false)
		time.Sleep(time.Minute)
		m.locked(func() { m.othersMiB = 13000 })
		m.after(t, 1100*time.Millisecond, "it is paused", func() bool { return len(m.evicted) == 1 && idle.swapped == 0 })
	})
}

func TestAnIdleGuestSleepsUntilItIsUsed(t *testing.T) {
	onMachine(t, 30*time.Second, func(t *testing.T, m *machine) {
		idle, busy := m.add("a", 300, false), m.add("a", 300, true)
		m.after(t, 29*time.Second, "it is awake at first", func() bool { return idle.swapped == 0 })
		time.Sleep(5 * time.Second)
		if !m.Asleep(idle) || m.Asleep(busy) {
			t.Fatal("the wrong guests sleep")
		}
		idle.locked(func() { idle.usedAt, idle.live, idle.swapped = time.Now(), idle.swapped, 0 })
		if m.Asleep(idle) {
			t.Error("a request has not woken it")
		}
		time.Sleep(30*time.Second + time.Millisecond)
		idle.locked(func() { idle.usedAt = time.Now() })
		m.after(t, 20*time.Second, "a request ends a sleep that has begun", func() bool { return idle.swapped == 0 })
	})
}

func TestEachTeamsBusyGuestsWeighAboutAsMuchAsOne(t *testing.T) {
	onMachine(t, 0, func(t *testing.T, m *machine) {
		var crowd *fakeGuest
		for range 100 {
			crowd = m.add("crowd", 1, true)
			m.add("mostly idle", 1, false)
		}
		worker := m.add("mostly idle", 1, true)
		m.after(t, 5*time.Second, "a hundred busy ones have a hundredth each", func() bool { return crowd.weight == 1 && worker.weight == 100 })
		m.locked(func() { m.guests = m.guests[198:199] })
		m.add("crowd", 1, true)
		m.after(t, 5*time.Second, "a team that is alone has the usual weights", func() bool { return crowd.weight == 100 })
	})
}

func TestTheTimersOfAnIdleGuestDoNotKeepItAwake(t *testing.T) {
	onMachine(t, 30*time.Second, func(t *testing.T, m *machine) {
		light, heavy := m.add("a", 300, false), m.add("a", 300, false)
		for range 10 {
			m.locked(func() { light.cpu, heavy.cpu = light.cpu+150*time.Millisecond, heavy.cpu+400*time.Millisecond })
			time.Sleep(5 * time.Second)
		}
		if !m.Asleep(light) || m.Asleep(heavy) {
			t.Error("the wrong guests sleep")
		}
	})
}
