package bench

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"agentenv/httpapi"
)

const largeFork = 128

var ownSteps = []string{"create", "resume", "pause"}

// measureOverhead records the server's own part of each of ownSteps. beside ends the names of the rows.
func (t *steps) measureOverhead(beside string) {
	note := func(step string, took split) { t.report.addTime("ours of a "+step+beside, took.ours()) }
	_ = t.rounds(t.runner.Rounds, func() {
		s, took := t.create(nil)
		note("create", took)
		t.first(s)
		t.act(s, "pause")
		note("resume", t.act(s, "connect"))
		t.first(s)
		note("pause", t.act(s, "pause"))
		t.kill(s)
	})
}

// grow forks up to count children, and returns those for which the server had room.
func (t *steps) grow(source httpapi.Connection, count int) (children []httpapi.Connection) {
	var results []httpapi.Forked
	t.do(func() error {
		_, err := t.runner.Call(t.runner.ctx, http.MethodPost, "/sandboxes/"+source.SandboxID+"/fork", options{"count": count, "timeout": lifetime}, &results)
		for _, result := range results {
			if result.Error == nil {
				children = append(children, *result.Sandbox)
			} else if result.Error.Code != http.StatusTooManyRequests {
				err = fmt.Errorf("fork: %w", result.Error)
			}
		}
		return err
	})
	return children
}

// measureDensity measures beside as many idle sandboxes as it is told to, or as the server has room for. Each row names the number.
func measureDensity(t *steps) error {
	r := t.runner
	const alone = " alone"
	t.measureOverhead(alone)
	source, _ := t.create(nil)
	t.first(source)
	t.do(r.settle)
	_, before := t.serviceUsage()
	idle := t.grow(source, min(largeFork, r.Idle))
	_, after := t.serviceUsage()
	if len(idle) == 0 {
		return errors.Join(t.err, errors.New("the server has no room for a fork"))
	}
	t.report.addTime(fmt.Sprintf("the three services' CPU for each child of a fork of %d", len(idle)), (after-before)/time.Duration(len(idle)))
	for len(idle) < r.Idle {
		more := t.grow(source, min(largeFork, r.Idle-len(idle)))
		if len(more) == 0 {
			break
		}
		idle = append(idle, more...)
	}
	t.kill(source) // which leaves room for the samples
	t.watchServices(len(idle))
	beside := fmt.Sprintf(" beside %d idle sandboxes", len(idle))
	t.measureOverhead(beside)
	for _, step := range ownSteps {
		t.report.compare("ours of a "+step+beside, "ours of a "+step+alone)
	}
	t.do(r.killAll)
	t.do(r.settle)
	t.do(func() error { return measureSlots(t) })
	return t.err
}
