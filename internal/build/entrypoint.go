package build

import (
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/imagecache"
	"agentenv/internal/guest"
)

// Docker's defaults for a HEALTHCHECK.
const (
	healthInterval = 30 * time.Second
	healthTimeout  = 30 * time.Second
	healthRetries  = 3
)

// entrypointOf returns what Docker would start for an image, or nil.
func entrypointOf(image imagecache.Image) *guest.Entrypoint {
	if len(image.Command) == 0 {
		return nil
	}
	return &guest.Entrypoint{Args: image.Command, Fixed: image.EntrypointLen, User: image.User, Dir: image.WorkingDir, Health: healthOf(image.Healthcheck)}
}

func healthOf(check *v1.HealthConfig) *guest.Health {
	if check == nil || len(check.Test) < 2 { // as after HEALTHCHECK NONE
		return nil
	}
	args := check.Test[1:]
	if check.Test[0] == "CMD-SHELL" {
		args = append([]string{"/bin/sh", "-c"}, args...)
	}
	return &guest.Health{
		Args: args, StartPeriod: check.StartPeriod,
		Interval: positiveOr(check.Interval, healthInterval), Timeout: positiveOr(check.Timeout, healthTimeout), Retries: positiveOr(check.Retries, healthRetries),
	}
}

func positiveOr[T ~int | ~int64](value, otherwise T) T {
	if value > 0 {
		return value
	}
	return otherwise
}
