package admission

import (
	"fmt"

	"agentenv/internal/auth"
)

// Load is an amount of running VMs.
type Load struct {
	Sandboxes int `json:"sandboxes"`
	VCPUs     int `json:"vcpus"`
	MemoryMiB int `json:"memoryMiB"`
}

// Plus returns the sum of two loads.
func (l Load) Plus(other Load) Load {
	return Load{l.Sandboxes + other.Sandboxes, l.VCPUs + other.VCPUs, l.MemoryMiB + other.MemoryMiB}
}

// Minus returns the difference of two loads.
func (l Load) Minus(other Load) Load {
	return Load{l.Sandboxes - other.Sandboxes, l.VCPUs - other.VCPUs, l.MemoryMiB - other.MemoryMiB}
}

// exceeds names the part of a quota that the load is over, if any.
func (l Load) exceeds(q auth.Quota) string {
	for _, part := range []struct {
		used, limit int
		unit        string
	}{{l.Sandboxes, q.Sandboxes, "running sandboxes"}, {l.VCPUs, q.VCPUs, "CPUs"}, {l.MemoryMiB, q.MemoryMiB, "MiB of memory"}} {
		if part.limit > 0 && part.used > part.limit {
			return fmt.Sprintf("%d %s", part.limit, part.unit)
		}
	}
	return ""
}

// Within refuses a team's load that is over its quota.
func (l Load) Within(q auth.Quota) error {
	if over := l.exceeds(q); over != "" {
		return fullError("for the team's quota of %s; pause or kill some", over)
	}
	return nil
}

// fullError has the words that evaluation harnesses look for, upon which they wait for room instead of failing.
func fullError(reason string, args ...any) error {
	return fmt.Errorf("%w: you have reached the maximum number of concurrent sandboxes %s", ErrFull, fmt.Sprintf(reason, args...))
}
