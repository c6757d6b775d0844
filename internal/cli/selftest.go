package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/guest/envd"
	"agentenv/internal/ids"
	"agentenv/internal/pace"
	"agentenv/internal/service"
	"agentenv/internal/templates"
)

// selfTest takes a sandbox through a pause and a fork. It is the only test that the user's own Firecracker binary and CPU get.
// With dropsPages it also has the VMM give memory back, which its filter on system calls must allow.
func selfTest(ctx context.Context, c *client, dropsPages bool) (err error) {
	const timeout = 30 * time.Minute
	shell := func(s httpapi.Connection, script string) (string, error) {
		var out strings.Builder
		end, err := c.inside(s.SandboxID, s.EnvdAccessToken).processes().Run(ctx, envd.Command{Cmd: "sh", Args: []string{"-c", script}}, "", &out, &out)
		if err != nil {
			return "", fmt.Errorf("run the self-test's command: %w", err)
		} else if end.ExitCode != 0 {
			return "", fmt.Errorf("the self-test's command ended with %s: %s", end.Status, out.String())
		}
		return out.String(), nil
	}
	mark := ids.New()
	source, err := c.create(ctx, templates.Base, timeout, createOptions{env: map[string]string{"MARK": mark}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.kill(ctx, source.SandboxID)) }()
	if _, err := shell(source, `echo "$MARK" >/dev/shm/mark && echo "$MARK" | dd of=mark conv=sync oflag=direct bs=4096 status=none`); err != nil {
		return err
	}
	if dropsPages {
		if _, err := shell(source, "dd if=/dev/zero of=/dev/null bs=64M count=1 status=none"); err != nil {
			return err
		}
		if err := awaitRelease(ctx, c, source.SandboxID); err != nil {
			return fmt.Errorf("take freed memory back, which sandbox.reclaim = false turns off: %w", err)
		}
	}
	if err := c.pause(ctx, source.SandboxID); err != nil {
		return err
	}
	if err := c.resume(ctx, source.SandboxID, timeout, false, templates.Size{}); err != nil {
		return err
	}
	children, err := c.fork(ctx, source.SandboxID, 1, timeout, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.kill(ctx, children[0].SandboxID)) }()
	out, err := shell(children[0], "cat /dev/shm/mark && dd if=mark iflag=direct bs=4096 status=none")
	if err == nil && strings.TrimRight(out, "\x00") != mark+"\n"+mark+"\n" {
		err = fmt.Errorf("the fork does not have its parent's memory and disk: it read %.80q", out)
	}
	return err
}

// awaitRelease waits a while for a sandbox's memory to shrink. It fails only if the sandbox does, since a host may forbid ptrace.
func awaitRelease(ctx context.Context, c *client, id string) error {
	const shrunk, patience = 16 << 20, 20 * time.Second
	var peak int64
	for deadline := time.Now().Add(patience); time.Now().Before(deadline) && pace.Sleep(ctx, time.Second); {
		cost, err := get[service.Cost](ctx, c, sandboxPath(id, "/cost"))
		if peak = max(peak, cost.MemoryBytes); err != nil || cost.MemoryBytes > 0 && cost.MemoryBytes < peak-shrunk {
			return err
		}
	}
	return ctx.Err()
}
