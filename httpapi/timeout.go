package httpapi

import (
	"cmp"
	"net/http"
	"time"
)

// timeout checks the lifetime that a request asks for.
func (c *Config) timeout(r *http.Request, seconds *int64, fallback time.Duration) (time.Duration, error) {
	longest := min(c.MaxTimeout, cmp.Or(c.Teams.Quota(caller(r).Team).Lifetime(), c.MaxTimeout))
	if seconds == nil {
		return min(fallback, longest), nil
	}
	return timeoutWithin(*seconds, longest)
}

func timeoutWithin(seconds int64, longest time.Duration) (time.Duration, error) {
	if limit := int64(longest.Seconds()); seconds <= 0 || seconds > limit {
		return 0, badRequest("timeout must be from 1 to %d seconds, not %d", limit, seconds)
	}
	return time.Duration(seconds) * time.Second, nil
}
