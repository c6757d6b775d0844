package sandbox

import "agentenv/internal/admission"

// footprint estimates the memory that a record takes. It leaves out the sandbox's log, which is short.
func (s *Spec) footprint() int {
	const fixed, perAddress, perDomain = 2048, 32, 256
	addresses := len(s.Egress.Allow) + len(s.Egress.Deny) + len(s.Ingress.TLSPorts)
	return fixed + admission.MapFootprint(s.Metadata) + admission.MapFootprint(s.Env) + perAddress*addresses + perDomain*len(s.Egress.Domains)
}

// checkFootprint refuses one more sandbox if its team's records would take too much memory.
func (x *Index) checkFootprint(more *Spec) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	return admission.CheckFootprint("sandboxes, with their metadata and variables", x.footprints[more.Team]+more.footprint())
}
