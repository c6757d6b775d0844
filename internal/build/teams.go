package build

import (
	"errors"

	"agentenv/internal/auth"
	"agentenv/internal/templates"
)

// ForgetTeams ends the jobs of deleted teams, and drops their uploads, cached steps and automatic templates.
func (b *Builder) ForgetTeams(deletions map[string]auth.Deletion) error {
	templateIDs := map[string]bool{}
	b.Jobs.mu.Lock()
	for _, j := range b.Jobs.byID {
		if deletions[j.Team].Covers(j.CreatedAt) {
			templateIDs[j.TemplateID] = true
		}
	}
	b.Jobs.mu.Unlock()
	for id := range templateIDs {
		b.ForgetTemplate(id)
	}
	return errors.Join(
		b.Steps.drop(func(s CachedStep) bool { return deletions[s.Team].Covers(s.UsedAt) }),
		b.Images.Cache.Automatics.Drop(func(a templates.Automatic) bool { return deletions[a.Team].Covers(a.CreatedAt) }))
}
