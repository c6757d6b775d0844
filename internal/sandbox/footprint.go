package sandbox

import "agentenv/internal/admission"

// footprint estimates the memory that a record takes. It leaves out the sandbox's log, which is short.
func (s *Spec) footprint() int {
	const fixed, perAddress, perDomain = 2048, 32, 256
	addresses := len(s.Egress.Allow) + len(s.Egress.Deny) + len(s.Ingress.TLSPorts)
	size := fixed + admission.MapFootprint(s.Metadata) + admission.MapFootprint(s.Env) + perAddress*addresses + perDomain*len(s.Egress.Domains)
	for _, headers := range s.Egress.Rules {
		size += perDomain + admission.MapFootprint(headers)
	}
	for _, mount := range s.Mounts {
		size += perDomain + len(mount.Path)
	}
	if s.Egress.Proxy != nil {
		size += fixed + len(s.Egress.Proxy.CACert)
	}
	return size + admission.MapFootprint(s.Audiences)
}

// checkFootprint refuses one more sandbox if its team's records would take too much memory.
func (x *Index) checkFootprint(more *Spec) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	return admission.CheckFootprint("sandboxes, with their metadata and variables", x.footprints[more.Team]+more.footprint())
}
