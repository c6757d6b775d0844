package agent

import (
	"context"
	"fmt"
	"net/http"

	"agentenv/internal/guest"
)

// readiness is the outcome of starting what the template has chosen as its init.
type readiness struct {
	known   chan struct{} // closed once failure is set
	failure error
}

func (a *agent) startInit(m guest.Mount) {
	go func() {
		defer close(a.readiness.known)
		ctx, cancel := context.WithTimeoutCause(context.Background(), guest.ReadyLimit, fmt.Errorf("it was not ready after %s", guest.ReadyLimit))
		defer cancel()
		var err error
		switch {
		case m.Init == guest.InitSystemd:
			err = a.bootSystemd(ctx)
		case m.Init == guest.InitEntrypoint && !m.BuildStep:
			err = a.runEntrypoint(ctx, m.Entrypoint)
		}
		if err != nil {
			a.activity.log("%s has failed: %v", m.Init, err)
			a.readiness.failure = err
		}
	}()
}

func (a *agent) awaitReady(w http.ResponseWriter, r *http.Request) {
	select {
	case <-a.readiness.known:
	case <-r.Context().Done():
		return
	}
	var answer guest.Readiness
	if a.readiness.failure != nil {
		answer.Failure = a.readiness.failure.Error()
	}
	writeJSON(w, http.StatusOK, answer)
}
