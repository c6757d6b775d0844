package agent

import (
	"strings"
	"testing"
	"time"

	"agentenv/internal/guest"
)

func TestAnEntrypointIsReadyOrSaysWhyNot(t *testing.T) {
	shell := func(script string) []string { return []string{"sh", "-c", script} }
	check := func(script string, patience, timeout time.Duration) *guest.Health {
		return &guest.Health{Args: shell(script), Interval: patience / 2, Retries: 2, Timeout: timeout}
	}
	for name, c := range map[string]struct {
		args   []string
		health *guest.Health
		words  []string
	}{
		"healthy at the second check": {shell("until [ -e asked ]; do sleep 0.01; done; touch up; exec sleep 1000"), check("test -e up || ! touch asked", time.Hour, time.Hour), nil},
		"a daemon's starter":          {shell("touch up"), check("test -e up", time.Hour, time.Hour), nil},
		"exits":                       {shell("echo no password >&2; exit 3"), check("false", time.Hour, time.Hour), []string{"exit status 3", "no password"}},
		"is missing":                  {[]string{"no-such-program"}, nil, []string{"not found in PATH"}},
		"stays unhealthy":             {shell("exec sleep 1000"), check("echo refused; false", 0, time.Hour), []string{"still unhealthy", "refused"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			entrypoint := &guest.Entrypoint{Args: c.args, Health: c.health, User: f.agent.root.User, Dir: f.dir}
			f.agent.init.start(guest.Mount{ReadyLimit: time.Hour, Root: guest.Root{Init: guest.InitEntrypoint, Entrypoint: entrypoint}})
			err := f.host().AwaitReady(t.Context(), guest.InitEntrypoint)
			if (err == nil) != (c.words == nil) {
				t.Fatalf("got %v", err)
			}
			for _, words := range c.words {
				if !strings.Contains(err.Error(), words) {
					t.Errorf("%q lacks %q", err, words)
				}
			}
			for _, p := range f.agent.processes.running() {
				if p.Tag != guest.InitEntrypoint {
					t.Errorf("the list has %+v", p)
				}
			}
		})
	}
}

func TestAnEntrypointThatIsNotReadyInTimeIsReported(t *testing.T) {
	f := newFixture(t)
	health := &guest.Health{Args: []string{"sleep", "1000"}, Interval: time.Hour, Timeout: time.Hour, Retries: 3}
	entrypoint := &guest.Entrypoint{Args: []string{"sleep", "1000"}, Health: health, User: f.agent.root.User, Dir: f.dir}
	f.agent.init.start(guest.Mount{ReadyLimit: 100 * time.Millisecond, Root: guest.Root{Init: guest.InitEntrypoint, Entrypoint: entrypoint}})
	if err := f.host().AwaitReady(t.Context(), guest.InitEntrypoint); err == nil || !strings.Contains(err.Error(), "not ready after 100ms") {
		t.Errorf("got %v", err)
	}
}
