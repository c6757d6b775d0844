package bench

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/service"
)

const (
	// touchAndFree fills a buffer of 600 MiB, which ends with its process.
	touchAndFree = "yes | dd bs=600M count=1 iflag=fullblock of=/dev/null status=none"
	inMemory     = "of=/dev/shm/file"
	// settleLimit is how long the store or the monitor gets to finish.
	settleLimit = 10 * time.Minute
)

func (t *steps) cost(s httpapi.Connection) (cost service.Cost) {
	t.do(t.runner.settle)
	t.do(func() error {
		_, err := t.runner.Call(t.runner.ctx, http.MethodGet, "/sandboxes/"+s.SandboxID+"/cost", nil, &cost)
		return err
	})
	return cost
}

// awaitCost polls until done is true of a sandbox's cost.
func (t *steps) awaitCost(s httpapi.Connection, done func(service.Cost) bool) (cost service.Cost) {
	for deadline := time.Now().Add(settleLimit); t.err == nil; time.Sleep(time.Second) {
		if cost = t.cost(s); done(cost) {
			break
		}
		if time.Now().After(deadline) {
			t.err = errors.New("the server has not come to rest")
		}
	}
	return cost
}

// settledBytes returns what a paused sandbox stores once that has stopped changing, and the store has no merge under way.
func (t *steps) settledBytes(s httpapi.Connection) int64 {
	var last int64
	quiet := 0
	return t.awaitCost(s, func(cost service.Cost) bool {
		stats, err := t.runner.Store.Stats(t.runner.ctx)
		if quiet++; err != nil || stats.Compacting || cost.StoredBytes != last {
			quiet = 0
		}
		last = cost.StoredBytes
		return quiet == 3
	}).StoredBytes
}

func (t *steps) addBytes(name string, bytes int64) { t.report.add(name, "MiB", float64(bytes)/mib) }

// measureReclaim takes each size once, since sizes hardly vary and each takes long.
func measureReclaim(t *steps) error {
	for _, measure := range []func(*steps, httpapi.Connection){measureFreedMemory, measureFreedPause, measureDeletedFile, measureRewrites, measureSleep} {
		s, _ := t.create(options{"memoryMB": 1024})
		t.shell(s, noise)
		measure(t, s)
		t.kill(s)
	}
	return t.err
}

func measureFreedMemory(t *steps, s httpapi.Connection) {
	before := t.cost(s)
	t.shell(s, touchAndFree)
	t.do(func() error { time.Sleep(30 * time.Second); return nil })
	t.addBytes("600 MiB touched and freed: the VMM's private memory 30 s later, over that before", t.cost(s).MemoryBytes-before.MemoryBytes)
}

func measureFreedPause(t *steps, s httpapi.Connection) {
	t.shell(s, "rm /dev/shm/noise && "+touchAndFree)
	t.do(func() error { _, err := t.runner.act(s, "pause"); return err })
	t.addBytes("600 MiB touched and freed: stored by a pause at once", t.cost(s).StoredBytes)
}

func measureDeletedFile(t *steps, s httpapi.Connection) {
	t.shell(s, writeScript(500, "")+" && sync && rm file /dev/shm/noise")
	t.do(func() error { _, err := t.runner.act(s, "pause"); return err })
	t.addBytes("500 MiB written and deleted: stored by a pause at once", t.cost(s).StoredBytes)
}

func measureRewrites(t *steps, s httpapi.Connection) {
	const first, last = "300 MiB of memory and of disk: stored after the first pause", "the same rewritten before each of ten pauses: stored once settled"
	for round := range 10 {
		if round > 0 {
			t.act(s, "connect")
		}
		t.shell(s, fmt.Sprintf("%s && %s && %s", noise, writeScript(300, inMemory), writeScript(300, "oflag=direct")))
		t.act(s, "pause")
		if round == 0 {
			t.addBytes(first, t.settledBytes(s))
		}
	}
	t.addBytes(last, t.settledBytes(s))
	t.report.compare(last, first)
}

func measureSleep(t *steps, s httpapi.Connection) {
	const slept, resumed = "first output after a sleep", "resume of the same guest"
	if !t.runner.Sleeps {
		t.do(func() error {
			return t.runner.Step("Skipped: sleep, since sandbox.sleep_after_seconds is not set", func() error { return nil })
		})
		return
	}
	t.shell(s, writeScript(300, inMemory))
	_ = t.rounds(t.fewer(), func() {
		cost := t.awaitCost(s, func(cost service.Cost) bool { return cost.Asleep })
		t.addBytes("300 MiB held, asleep: the VMM's private memory", cost.MemoryBytes)
		if cost.UnitBytes != 0 {
			t.addBytes("300 MiB held, asleep: the unit's memory.current", cost.UnitBytes)
		}
		t.report.addSplit(slept, t.first(s))
	})
	t.addBytes("300 MiB held, asleep: in swap", t.cost(s).SwappedBytes)
	_ = t.rounds(t.fewer(), func() {
		t.act(s, "pause")
		t.resume(resumed, s)
	})
	t.report.compare(slept, resumed+toOutput)
}
