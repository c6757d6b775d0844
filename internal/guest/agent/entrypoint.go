package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/pace"
)

const (
	// An entrypoint without a health check is ready once the guest has been idle for settleWindow, or else after settleLimit.
	settleWindow = time.Second
	settleLimit  = 30 * time.Second
	// maxTail is how much of a failed command's output is reported.
	maxTail = 2 << 10
)

// tail keeps the end of a command's output.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) add(data []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, data...)
	t.text = t.text[max(0, len(t.text)-maxTail):]
}

// explain adds the output to an error.
func (t *tail) explain(err error, whose string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if text := strings.TrimSpace(string(t.text)); text != "" {
		return fmt.Errorf("%w\n%s output:\n%s", err, whose, text)
	}
	return err
}

// follow passes on a process's output until it has ended.
func follow(p *process, l *listener, output func([]byte)) {
	defer p.leave(l)
	for {
		select {
		case out := <-l.output:
			output(append(out.Stdout, out.Stderr...))
		case <-p.ended:
			return
		}
	}
}

// launchOf is a command as Docker would run it for the image: as its USER or else root, and without input.
func (i *initRunner) launchOf(e *guest.Entrypoint, args []string) (launch, error) {
	acct, err := i.agent.account(cmp.Or(e.User, "0"))
	command := envd.Command{Cmd: args[0], Args: args[1:], Cwd: cmp.Or(e.Dir, "/")}
	return launch{StartRequest: &envd.StartRequest{Process: command, Stdin: new(false)}, account: acct, env: i.agent.environment(acct, nil)}, err
}

// runEntrypoint returns once the image's command is ready, and leaves it running.
func (i *initRunner) runEntrypoint(ctx context.Context, e *guest.Entrypoint) error {
	if e == nil || len(e.Args) == 0 {
		return errors.New("the image has neither ENTRYPOINT nor CMD")
	}
	command, err := i.launchOf(e, e.Args)
	if err != nil {
		return err
	}
	command.Tag = guest.InitEntrypoint
	p, l, err := i.agent.processes.start(context.WithoutCancel(ctx), command)
	if err != nil {
		return errors.New(classify(err).Message())
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var output tail
	go func() {
		follow(p, l, func(data []byte) {
			output.add(data)
			for line := range strings.Lines(string(data)) {
				i.agent.activity.log("entrypoint: %.1000s", strings.TrimRight(line, "\r\n"))
			}
		})
		if p.end.Error != "" { // one that exits with 0 may have started a daemon
			fail(fmt.Errorf("%.200q ended with %s", e.Args, p.end.Error))
		}
	}()
	if e.Health != nil {
		err = i.awaitHealthy(ctx, e)
	} else {
		err = awaitIdle(ctx)
	}
	if err != nil {
		return output.explain(err, "Its")
	}
	return nil
}

// awaitHealthy runs the health check much more often than its interval asks, since a create is waiting. It gives up when Docker would.
func (i *initRunner) awaitHealthy(ctx context.Context, e *guest.Entrypoint) error {
	health := e.Health
	patience := health.StartPeriod + time.Duration(health.Retries)*health.Interval
	began := time.Now()
	for failures, delay := 1, 100*time.Millisecond; ; failures, delay = failures+1, min(2*delay, time.Second) {
		err := i.checkHealth(ctx, e)
		if ctx.Err() != nil {
			return errors.Join(context.Cause(ctx), err)
		}
		if err == nil {
			return nil
		}
		if failures >= health.Retries && time.Since(began) >= patience {
			return fmt.Errorf("it was still unhealthy after %s: %w", patience, err)
		}
		if !pace.Sleep(ctx, delay) {
			return errors.Join(context.Cause(ctx), err)
		}
	}
}

func (i *initRunner) checkHealth(ctx context.Context, e *guest.Entrypoint) error {
	check, err := i.launchOf(e, e.Health.Args)
	if err != nil {
		return err
	}
	check.hidden, check.Alone = true, true
	timed, cancel := context.WithTimeout(ctx, e.Health.Timeout)
	defer cancel()
	p, l, err := i.agent.processes.start(timed, check)
	if err != nil {
		return fmt.Errorf("the health check: %s", classify(err).Message())
	}
	defer context.AfterFunc(ctx, p.killSession)()
	var output tail
	follow(p, l, output.add)
	switch {
	case p.end.Error == "":
		return nil
	case ctx.Err() != nil:
		return errors.New("the health check had not passed")
	case p.killed.Load():
		return output.explain(fmt.Errorf("the health check took more than %s", e.Health.Timeout), "The check's")
	}
	return output.explain(fmt.Errorf("the health check ended with %s", p.end.Error), "The check's")
}

// awaitIdle waits until the guest has stopped computing and reading, which a server does once it has started.
func awaitIdle(ctx context.Context) error {
	for began := time.Now(); time.Since(began) < settleLimit; {
		before := readCPUTicks()
		if !pace.Sleep(ctx, settleWindow) {
			return context.Cause(ctx)
		}
		// A CPU has 100 ticks in a second.
		if after := readCPUTicks(); after.busy+after.waiting < before.busy+before.waiting+10 {
			break
		}
	}
	return nil
}
