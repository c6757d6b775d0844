package daemon

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"time"
)

const (
	dockerSetupUnit  = "agentenv-setup-docker.service"
	dockerSetupLimit = 2 * time.Hour
)

// setUpDocker runs agentenv setup --docker. The packaged API service lacks the privileges for that, so it has systemd do it.
func (s *server) setUpDocker(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, dockerSetupLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, s.Self, "setup", "--docker", "--config="+s.settings.File)
	if s.packaged {
		cmd = exec.CommandContext(ctx, "systemctl", "start", dockerSetupUnit)
	}
	output, err := cmd.CombinedOutput()
	if err == nil {
		return nil
	}
	if s.packaged {
		output, _ = exec.CommandContext(ctx, "systemctl", "show", "--value", "--property=StatusText", dockerSetupUnit).Output()
	}
	output = bytes.TrimSpace(output)
	return fmt.Errorf("%w: %s", err, output[max(0, len(output)-2000):])
}
