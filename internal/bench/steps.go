package bench

import (
	"fmt"
	"net/http"

	"agentenv/httpapi"
)

// steps runs the steps of the measurements, and records their results. After the first failure it skips every later step.
type steps struct {
	runner *runner
	report *Report
	bare   *baseline // nil until a measurement needs it
	err    error
}

func (t *steps) do(work func() error) {
	if t.err == nil {
		t.err = work()
	}
}

// rounds repeats a sample.
func (t *steps) rounds(n int, sample func()) error {
	for ; n > 0 && t.err == nil; n-- {
		sample()
	}
	return t.err
}

// fewer is the number of rounds for samples that take long.
func (t *steps) fewer() int { return max(min(3, t.runner.Rounds), t.runner.Rounds/5) }

func (t *steps) create(extra options) (s httpapi.Connection, took split) {
	t.do(t.runner.settle)
	t.do(func() (err error) { s, took, err = t.runner.create(extra); return err })
	return s, took
}

func (t *steps) act(s httpapi.Connection, action string) (took split) {
	t.do(t.runner.settle)
	t.do(func() (err error) { took, err = t.runner.act(s, action); return err })
	return took
}

func (t *steps) first(s httpapi.Connection) (took split) {
	t.do(func() (err error) { took, err = t.runner.first(s); return err })
	return took
}

func (t *steps) shell(s httpapi.Connection, script string) {
	t.do(func() error { _, err := t.runner.shell(s, script); return err })
}

func (t *steps) kill(s httpapi.Connection) { t.do(func() error { return t.runner.kill(s) }) }

// started records a start to the API's answer, and to a first command's output.
func (t *steps) started(name string, s httpapi.Connection, took split) {
	t.report.addSplit(name, took)
	t.report.addSplit(name+toOutput, took.plus(t.first(s)))
}

func (t *steps) reads() (sum int64) {
	t.do(func() error {
		stats, err := t.runner.Store.Stats(t.runner.ctx)
		for _, n := range stats.FUSEReads {
			sum += n
		}
		return err
	})
	return sum
}

// resume resumes a sandbox, and records the time and the FUSE reads that it took.
func (t *steps) resume(name string, s httpapi.Connection) {
	t.do(t.runner.settle)
	before := t.reads()
	t.started(name, s, t.act(s, "connect"))
	t.report.add(name+toOutput+": FUSE reads", "reads", float64(t.reads()-before))
}

func (t *steps) fork(s httpapi.Connection, count int) (children []httpapi.Connection, took split) {
	var results []httpapi.Forked
	t.do(t.runner.settle)
	t.do(func() (err error) {
		took, err = t.runner.post("/sandboxes/"+s.SandboxID+"/fork", options{"count": count, "timeout": lifetime}, &results)
		for _, result := range results {
			if result.Error != nil {
				return fmt.Errorf("fork: %w", result.Error)
			}
			children = append(children, *result.Sandbox)
		}
		return err
	})
	return children, took
}

// snapshot times a snapshot of a sandbox, and deletes it again. The sandbox keeps its layers.
func (t *steps) snapshot(s httpapi.Connection) (took split) {
	var made httpapi.Snapshot
	t.do(func() (err error) {
		took, err = t.runner.post("/sandboxes/"+s.SandboxID+"/snapshots", options{}, &made)
		return err
	})
	t.do(func() error {
		_, err := t.runner.Call(t.runner.ctx, http.MethodDelete, "/templates/"+made.SnapshotID, nil, nil)
		return err
	})
	return took
}
