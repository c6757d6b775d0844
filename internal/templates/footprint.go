package templates

import (
	"slices"

	"agentenv/internal/admission"
)

// footprint estimates the memory that a template's record takes.
func (t Template) footprint() (bytes int) {
	const perBuild, perString = 1024, 32
	for _, b := range t.Builds {
		bytes += perBuild + admission.MapFootprint(b.Env) + admission.MapFootprint(b.Metadata)
		for _, text := range slices.Concat(b.Root.Env, b.Root.Entrypoint.Words(), b.Tags) {
			bytes += perString + len(text)
		}
		if b.Built == nil {
			continue
		}
		bytes += admission.MapFootprint(b.Built.Env) + 2*perString*len(b.Built.OtherIDs)
		if start := b.Built.Start; start != nil {
			bytes += len(start.Command) + len(start.Ready) + admission.MapFootprint(start.Scope.Env)
		}
	}
	return bytes
}

// checkGrowth refuses a change after which the team's templates would take too much memory. A template may always shrink.
func (c *Catalog) checkGrowth(old, t Template) error {
	more := t.footprint() - old.footprint()
	if more <= 0 {
		return nil
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return admission.CheckFootprint("templates and snapshots, with their tags and variables", c.footprints[t.Team]+more)
}
