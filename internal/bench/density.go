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

// ours records our part of each of ownSteps.
func (t *steps) ours(beside string) {
	note := func(step string, took split) { t.addTime("ours of a "+step+beside, took.ours()) }
	_ = t.rounds(t.Rounds, func() {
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
		_, err := t.Call(t.ctx, http.MethodPost, "/sandboxes/"+source.SandboxID+"/fork", options{"count": count, "timeout": lifetime}, &results)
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

// density measures beside as many idle sandboxes as it is told to, or as the server has room for. Each row names the number.
func (r *runner) density() error {
	t := r.steps()
	const alone = " alone"
	t.ours(alone)
	source, _ := t.create(nil)
	t.first(source)
	t.do(r.settle)
	_, before := t.serviceUsage()
	idle := t.grow(source, min(largeFork, r.Idle))
	_, after := t.serviceUsage()
	if len(idle) == 0 {
		return errors.Join(t.err, errors.New("the server has no room for a fork"))
	}
	r.addTime(fmt.Sprintf("the three services' CPU for each child of a fork of %d", len(idle)), (after-before)/time.Duration(len(idle)))
	for more := idle; len(more) > 0 && len(idle) < r.Idle; idle = append(idle, more...) {
		more = t.grow(source, min(largeFork, r.Idle-len(idle)))
	}
	t.kill(source) // which leaves room for the samples
	t.watchServices(len(idle))
	beside := fmt.Sprintf(" beside %d idle sandboxes", len(idle))
	t.ours(beside)
	for _, step := range ownSteps {
		r.compare("ours of a "+step+beside, "ours of a "+step+alone)
	}
	t.do(r.killAll)
	t.do(r.settle)
	t.do(r.slots)
	return t.err
}
