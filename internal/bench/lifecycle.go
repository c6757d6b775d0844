package bench

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/httpapi"
)

const (
	toOutput    = ", to first output"
	bareStart   = "baseline: spawn and load"
	sharedStart = "baseline: the same from one memory file for all"
	barePause   = "baseline: full snapshot and disk copy"
)

func (t *steps) baseline(name string, pause bool) {
	t.do(func() (err error) {
		if t.bare == nil {
			t.bare, err = newBaseline(t.runner)
		}
		return err
	})
	t.do(t.runner.settle)
	t.do(func() error { return t.bare.sample(t.runner.ctx, t.report, name, pause) })
}

func (t *steps) baselineIfLacking() {
	if row := t.report.find(bareStart); row == nil || row.Samples < t.runner.Rounds {
		t.baseline(bareStart, false)
	}
}

// measureLifecycle alternates with the baseline, so that a change in the host's load affects both.
func measureLifecycle(t *steps) error {
	r := t.runner
	defer func() {
		for _, bare := range []string{bareStart, sharedStart} {
			for _, start := range []string{"create", "first resume", "resume"} {
				t.report.compare(start+toOutput, bare+toOutput)
			}
		}
		t.report.compare("pause", barePause)
	}()
	return t.rounds(r.Rounds, func() {
		s, took := t.create(nil)
		t.started("create", s, took)
		t.report.addSplit("first pause", t.act(s, "pause"))
		t.resume("first resume", s)
		t.report.addSplit("pause", t.act(s, "pause"))
		t.resume("resume", s)
		t.report.addSplit("snapshot", t.snapshot(s))
		t.kill(s)
		t.baseline(bareStart, true)
		t.baseline(sharedStart, false)
	})
}

func measureForks(t *steps) error {
	r := t.runner
	for _, count := range slices.Compact([]int{1, min(8, r.Many), r.Many}) {
		name := fmt.Sprint("fork of ", count)
		rounds := t.fewer()
		if count == 1 {
			rounds = r.Rounds
		}
		_ = t.rounds(rounds, func() {
			s, _ := t.create(nil)
			t.first(s)
			children, took := t.fork(s, count)
			t.report.addSplit(name, took)
			t.report.addTime(name+": source frozen", took.frozen)
			began := time.Now()
			t.do(func() error {
				return r.each(children, func(s httpapi.Connection) error { _, err := r.shell(s, ":"); return err })
			})
			t.report.addTime(name+toOutput+" of all", took.total+time.Since(began))
			t.do(r.killAll)
		})
	}
	t.report.compare(fmt.Sprintf("fork of %d: source frozen", r.Many), "fork of 1: source frozen")
	return t.err
}

func (r *runner) each(list []httpapi.Connection, call func(httpapi.Connection) error) error {
	var g errgroup.Group
	for _, s := range list {
		g.Go(func() error { return call(s) })
	}
	return g.Wait()
}

func measurePool(t *steps) (err error) {
	r := t.runner
	status, err := r.status()
	if err != nil {
		return err
	}
	set := func(ctx context.Context, sizes map[string]int) error {
		_, err := r.Call(ctx, http.MethodPut, httpapi.AdminPools, sizes, nil)
		return err
	}
	defer func() { err = errors.Join(err, set(context.WithoutCancel(r.ctx), status.Pools)) }()
	sizes := map[string]int{}
	maps.Copy(sizes, status.Pools)
	sizes[r.Template]++
	t.do(func() error { return set(r.ctx, sizes) })
	const name = "create from a pool"
	defer t.report.compare(name+toOutput, bareStart+toOutput)
	defer t.report.compare(name, bareStart)
	return t.rounds(r.Rounds, func() {
		t.do(func() error { return r.awaitStandby(status.Standby + 1) })
		t.baselineIfLacking()
		s, took := t.create(nil)
		t.started(name, s, took)
		t.kill(s)
	})
}

func (r *runner) awaitStandby(n int) error {
	for deadline := time.Now().Add(5 * time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if status, err := r.status(); err != nil || status.Standby >= n {
			return err
		}
	}
	return errors.New("the pool does not fill; the host may be short of memory")
}

func measureBurst(t *steps) error {
	r := t.runner
	return t.rounds(t.fewer(), func() {
		t.do(r.settle)
		began := time.Now()
		t.do(func() error {
			return r.each(make([]httpapi.Connection, r.Many), func(httpapi.Connection) error {
				_, err := r.Call(r.ctx, http.MethodPost, "/v2/sandboxes", r.request(nil), nil)
				return err
			})
		})
		t.report.add(fmt.Sprintf("burst of %d creates", r.Many), "1/s", float64(r.Many)/time.Since(began).Seconds())
		t.do(r.killAll)
	})
}

// dropCache takes the files of some of the server's folders out of the page cache, and leaves the rest of the host's alone.
func (t *steps) dropCache(dirs ...string) {
	t.do(t.runner.settle)
	for _, dir := range dirs {
		paths, _ := filepath.Glob(filepath.Join(dir, "*"))
		for _, path := range paths {
			if f, err := os.Open(path); err == nil { // else it has just been collected
				t.do(func() error { return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) })
				_ = f.Close()
			}
		}
	}
}

func measureCold(t *steps) error {
	const name = "resume with the cache dropped"
	r := t.runner
	s, _ := t.create(nil)
	t.first(s)
	defer t.report.compare(name+toOutput, bareStart+toOutput)
	return t.rounds(r.Rounds, func() {
		t.act(s, "pause")
		t.baselineIfLacking()
		t.dropCache(r.Store.ViewsDir(), filepath.Join(r.DataDir, "snapshots", "layers"))
		t.resume(name, s)
	})
}

func measureDepth(t *steps) error {
	r := t.runner
	deep, _ := t.create(nil)
	for n := range 99 {
		t.shell(deep, fmt.Sprintf("echo >file%d && sync", n))
		t.snapshot(deep)
	}
	// Each sample is a first resume, of a child that has the stack below it.
	shallow, _ := t.create(nil)
	defer t.report.compare("resume at depth 100"+toOutput, "resume at depth 1"+toOutput)
	return t.rounds(r.Rounds, func() {
		for i, source := range []httpapi.Connection{shallow, deep} {
			children, _ := t.fork(source, 1)
			if t.err == nil {
				t.first(children[0])
				t.act(children[0], "pause")
				t.started([]string{"resume at depth 1", "resume at depth 100"}[i], children[0], t.act(children[0], "connect"))
				t.kill(children[0])
			}
		}
		t.kill(shallow)
		shallow, _ = t.create(nil)
	})
}

func measureSize(t *steps) error {
	r := t.runner
	defer t.report.compare("pause of 4096 MiB", "pause of 512 MiB")
	return t.rounds(r.Rounds, func() {
		for _, mib := range []int{512, 4096} {
			s, _ := t.create(options{"memoryMB": mib})
			t.first(s)
			t.report.addSplit(fmt.Sprintf("pause of %d MiB", mib), t.act(s, "pause"))
			t.kill(s)
		}
	})
}
