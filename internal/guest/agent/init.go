package agent

import (
	"context"
	"fmt"
	"net/http"

	"agentenv/internal/guest"
)

// initRunner starts what the template has chosen as its init, and knows the outcome.
type initRunner struct {
	agent   *agent
	known   chan struct{} // closed once failure is set
	failure error
}

func (i *initRunner) start(m guest.Mount) {
	go func() {
		defer close(i.known)
		ctx, cancel := context.WithTimeoutCause(context.Background(), m.ReadyLimit, fmt.Errorf("it was not ready after %s", m.ReadyLimit))
		defer cancel()
		var err error
		switch {
		case m.Init == guest.InitSystemd:
			err = i.bootSystemd(ctx)
		case m.Init == guest.InitEntrypoint && !m.BuildStep:
			err = i.runEntrypoint(ctx, m.Entrypoint)
		}
		if err != nil {
			i.agent.activity.log("%s has failed: %v", m.Init, err)
			i.failure = err
		}
	}()
}

func (i *initRunner) awaitReady(w http.ResponseWriter, r *http.Request) {
	select {
	case <-i.known:
	case <-r.Context().Done():
		return
	}
	var answer guest.Readiness
	if i.failure != nil {
		answer.Failure = i.failure.Error()
	}
	writeJSON(w, http.StatusOK, answer)
}
