package sandbox

import "fmt"

// MaxWeight bounds the memory that one team's sandboxes take as records, and likewise its templates.
// Without it only the disk would bound those that are paused.
var MaxWeight = 512 << 20

// TextWeight estimates the memory that pairs take.
func TextWeight(pairs map[string]string) (bytes int) {
	const entry = 96
	for key, value := range pairs {
		bytes += entry + len(key) + len(value)
	}
	return bytes
}

// weight leaves out the sandbox's log, which is short.
func (s *Spec) weight() int {
	const fixed, address, domain = 2048, 32, 256
	e := &s.Egress
	return fixed + TextWeight(s.Metadata) + TextWeight(s.Env) + address*(len(e.Allow)+len(e.Deny)+len(s.Ingress.TLSPorts)) + domain*len(e.Domains)
}

// CheckWeight refuses records that would be over MaxWeight.
func CheckWeight(records string, bytes int) error {
	if bytes > MaxWeight {
		return fmt.Errorf("%w of %d MiB for the records of its %s; delete some", ErrQuota, MaxWeight>>20, records)
	}
	return nil
}

func (m *Manager) checkWeight(more *Spec) error {
	return CheckWeight("sandboxes, with their metadata and variables", m.index.weightOf(more.Team)+more.weight())
}

func (x *Index) weightOf(team string) int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.weights[team]
}
