package mcpgateway

import (
	"context"
	"fmt"
	"strings"
)

// Pull fetches servers ahead of a launch. Each name is one of the catalog's, github/OWNER/REPO, or an image with a slash or a tag.
func (g *Gateway) Pull(ctx context.Context, names []string) error {
	catalog := g.catalog()
	for _, name := range names {
		if err := g.pull(ctx, catalog, name); err != nil {
			return fmt.Errorf("server %.200q: %w", name, err)
		}
		fmt.Fprintln(g.log, "Pulled", name)
	}
	return nil
}

func (g *Gateway) pull(ctx context.Context, catalog *catalog, name string) error {
	pullImage := func(image string) error {
		s := spec{Name: name, Image: image}
		if err := s.check(); err != nil {
			return err
		}
		return newRunner(s, g.workDir, g.inherited(), g.log).pull(ctx)
	}
	if strings.HasPrefix(name, githubPrefix) {
		repository, err := repositoryOf(name)
		if err != nil {
			return err
		}
		return newRunner(spec{Name: name, Repository: repository}, g.workDir, g.inherited(), g.log).prepare(ctx)
	}
	if strings.ContainsAny(name, "/:") {
		return pullImage(name)
	}
	entries, err := catalog.published(ctx, name)
	if err != nil {
		return err
	}
	// Only a launch's options will tell which of the entries is meant.
	var pulled []entry
	for _, e := range entries {
		if e.checkKind() != nil {
			continue
		}
		if err := pullImage(e.Image); err != nil {
			return err
		}
		pulled = append(pulled, e)
	}
	if len(pulled) == 0 {
		return entries[0].checkKind()
	}
	return catalog.keep(name, pulled)
}
