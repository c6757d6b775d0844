package mcpgateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// maxListed is the limit on each of a server's lists.
const maxListed = 10000

// features are what a server has, by name or by URI.
type features struct {
	tools     map[string]*mcp.Tool
	prompts   map[string]*mcp.Prompt
	resources map[string]*mcp.Resource
	templates map[string]*mcp.ResourceTemplate
}

func listFeatures(ctx context.Context, session *mcp.ClientSession) (f features, err error) {
	has := cmp.Or(session.InitializeResult().Capabilities, &mcp.ServerCapabilities{})
	if has.Tools != nil {
		f.tools, err = collect("tools", session.Tools(ctx, nil), func(t *mcp.Tool) string { return t.Name })
	}
	if has.Prompts != nil && err == nil {
		f.prompts, err = collect("prompts", session.Prompts(ctx, nil), func(p *mcp.Prompt) string { return p.Name })
	}
	if has.Resources != nil && err == nil {
		f.resources, err = collect("resources", session.Resources(ctx, nil), func(r *mcp.Resource) string { return r.URI })
	}
	if has.Resources != nil && err == nil {
		f.templates, err = collect("resource templates", session.ResourceTemplates(ctx, nil), func(t *mcp.ResourceTemplate) string { return t.URITemplate })
	}
	return f, err
}

func collect[T any](what string, list iter.Seq2[*T, error], key func(*T) string) (map[string]*T, error) {
	found, count := map[string]*T{}, 0
	for item, err := range list {
		// Many servers with resources do not know the request for templates.
		if refusal, ok := errors.AsType[*jsonrpc.Error](err); ok && refusal.Code == jsonrpc.CodeMethodNotFound {
			break
		} else if err != nil {
			return nil, fmt.Errorf("list its %s: %w", what, err)
		}
		if count++; count > maxListed {
			return nil, fmt.Errorf("it has more than %d %s", maxListed, what)
		}
		if item != nil {
			found[key(item)] = item
		}
	}
	return found, nil
}

// shelf offers one kind of feature of all servers, under names that differ.
type shelf[T any] struct {
	// separator comes between a server's label and a name that clashes.
	separator string
	// add gets a copy of the item, to rename by putting prefix before its name.
	add    func(s *server, prefix string, item T)
	remove func(names ...string)

	items   map[*server]map[string]*T
	offered map[string]*T
}

// update replaces a server's items. The names that result do not depend on the order of updates.
func (sh *shelf[T]) update(of *server, items map[string]*T) {
	if sh.items == nil {
		sh.items = map[*server]map[string]*T{}
	}
	sh.items[of] = items
	owners := map[string]int{}
	for _, items := range sh.items {
		for name := range items {
			owners[name]++
		}
	}
	offered := map[string]*T{}
	for _, s := range slices.SortedFunc(maps.Keys(sh.items), func(a, b *server) int { return cmp.Compare(a.Name, b.Name) }) {
		for _, name := range slices.Sorted(maps.Keys(sh.items[s])) {
			item, prefix := sh.items[s][name], ""
			for owners[name] > 1 && (owners[prefix+name] > 0 || offered[prefix+name] != nil) {
				prefix += s.label() + sh.separator
			}
			if sh.offered[prefix+name] == item || sh.tryAdd(s, prefix, item) {
				offered[prefix+name] = item
			}
		}
	}
	for name := range sh.offered {
		if offered[name] == nil {
			sh.remove(name)
		}
	}
	sh.offered = offered
}

// tryAdd leaves out an item that is malformed, for which the library panics.
func (sh *shelf[T]) tryAdd(s *server, prefix string, item *T) (added bool) {
	defer func() {
		if cause := recover(); cause != nil {
			s.out.say("has something malformed, which is left out: %v", cause)
		}
	}()
	sh.add(s, prefix, *item)
	return true
}

// offerThrough returns a function that makes a server's features those of front.
func offerThrough(front *mcp.Server) func(*server, features) {
	tools := shelf[mcp.Tool]{separator: "_", remove: front.RemoveTools, add: func(s *server, prefix string, t mcp.Tool) {
		handler := s.toolHandler(t.Name)
		t.Name = prefix + t.Name
		front.AddTool(&t, handler)
	}}
	prompts := shelf[mcp.Prompt]{separator: "_", remove: front.RemovePrompts, add: func(s *server, prefix string, p mcp.Prompt) {
		handler := s.promptHandler(p.Name)
		p.Name = prefix + p.Name
		front.AddPrompt(&p, handler)
	}}
	resources := shelf[mcp.Resource]{separator: "+", remove: front.RemoveResources, add: func(s *server, prefix string, r mcp.Resource) {
		r.URI = prefix + r.URI
		front.AddResource(&r, s.resourceHandler(prefix))
	}}
	templates := shelf[mcp.ResourceTemplate]{separator: "+", remove: front.RemoveResourceTemplates, add: func(s *server, prefix string, t mcp.ResourceTemplate) {
		t.URITemplate = prefix + t.URITemplate
		front.AddResourceTemplate(&t, s.resourceHandler(prefix))
	}}
	var mu sync.Mutex
	return func(s *server, f features) {
		mu.Lock()
		defer mu.Unlock()
		tools.update(s, f.tools)
		prompts.update(s, f.prompts)
		resources.update(s, f.resources)
		templates.update(s, f.templates)
	}
}
