package templates

import "agentenv/internal/sandbox"

// maxRecipeBytes bounds the recipes of one team's unfinished builds.
const maxRecipeBytes = 64 << 20

// weight estimates the memory that a template's record takes.
func (t Template) weight() (bytes int) {
	const build, text = 1024, 32
	for _, b := range t.Builds {
		bytes += build + sandbox.TextWeight(b.Env)
		for _, pair := range b.Root.Env {
			bytes += text + len(pair)
		}
		for _, tag := range b.Tags {
			bytes += text + len(tag)
		}
		if built := b.Built; built != nil {
			if bytes += sandbox.TextWeight(built.Env) + 2*text*len(built.OtherIDs); built.Start != nil {
				bytes += len(built.Start.Command) + len(built.Start.Ready) + sandbox.TextWeight(built.Start.Scope.Env)
			}
		}
	}
	return bytes
}

// checkGrowth always lets a template shrink.
func (c *Catalog) checkGrowth(old, t Template) error {
	more := t.weight() - old.weight()
	if more <= 0 {
		return nil
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return sandbox.CheckWeight("templates and snapshots, with their tags and variables", c.weights[t.Team]+more)
}

func (r Recipe) weight() int {
	const text = 32
	bytes := len(r.Start) + len(r.Ready) + len(r.Template)
	if r.Image != nil && r.Image.Auth != nil {
		bytes += len(r.Image.Auth.Username) + len(r.Image.Auth.Password)
	}
	for _, s := range r.Steps {
		bytes += 4*text + len(s.FilesHash)
		for _, arg := range s.Args {
			bytes += text + len(arg)
		}
	}
	return bytes
}
