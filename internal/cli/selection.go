package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"agentenv/httpapi"
	"agentenv/internal/ids"
	"agentenv/internal/sandbox"
)

const allStates = "running,paused,lost"

func hasStatus(err error, status int) bool {
	refusal, ok := errors.AsType[*httpapi.Error](err)
	return ok && refusal.Code == status
}

// fullID completes the start of a sandbox's ID. What no ID starts with is returned as it is, for the server to refuse.
func fullID(ctx context.Context, c *client, prefix string) (string, error) {
	if !ids.Valid(prefix) || len(prefix) >= ids.Length {
		return prefix, nil
	}
	found, err := getAll[httpapi.Listed](ctx, c, "/v2/sandboxes", url.Values{"state": {allStates}, "idPrefix": {prefix}})
	// An older server lists them all.
	switch found = slices.DeleteFunc(found, func(s httpapi.Listed) bool { return !strings.HasPrefix(s.SandboxID, prefix) }); len(found) {
	case 0:
		return prefix, err
	case 1:
		return found[0].SandboxID, err
	}
	return "", fmt.Errorf("%d sandboxes start with %s, among them %s and %s; give more of the ID", len(found), prefix, found[0].SandboxID, found[1].SandboxID)
}

// takesID lets the first argument of a command be the start of an ID.
func (a *app) takesID(cmd *cobra.Command) *cobra.Command {
	cmd.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		args[0], err = fullID(cmd.Context(), a.api(), args[0])
		if errors.Is(err, errNoServer) { // the command says so itself, unless it can do without
			return nil
		}
		return err
	}
	return cmd
}

// source is something whose files can be read.
type source struct {
	name string
	// isTemplate is true of a snapshot too.
	isTemplate bool
}

func (s source) path(rest string) string {
	if s.isTemplate {
		return "/templates/" + url.PathEscape(s.name) + rest
	}
	return sandboxPath(s.name, rest)
}

// findSource prefers a template's whole name to the start of a sandbox's ID.
func findSource(ctx context.Context, c *client, name string) (source, error) {
	if err := c.do(ctx, http.MethodGet, "/templates/aliases/"+url.PathEscape(name), nil); !hasStatus(err, http.StatusNotFound) {
		return source{name, true}, err
	}
	id, err := fullID(ctx, c, name)
	return source{name: id, isTemplate: !ids.Valid(id)}, err
}

// filters are the values of --filter.
type filters []string

func addFilterFlag(cmd *cobra.Command) *filters {
	f := new(filters)
	cmd.Flags().StringArrayVarP((*[]string)(f), "filter", "f", nil, "only those with `label=KEY[=VALUE]`, state=STATE or template=NAME; all labels must match, and any state")
	return f
}

// list returns the sandboxes that match. states counts only if no filter names one.
func (f filters) list(ctx context.Context, c *client, states string) ([]httpapi.Listed, error) {
	query, pairs := url.Values{}, url.Values{}
	var labels []string
	for _, filter := range f {
		switch kind, wanted, _ := strings.Cut(filter, "="); {
		case wanted == "":
			return nil, fmt.Errorf("--filter takes label=KEY[=VALUE], state=STATE or template=NAME, not %q", filter)
		case kind == "label":
			if key, value, exact := strings.Cut(wanted, "="); exact {
				pairs.Set(url.PathEscape(key), url.PathEscape(value))
			}
			labels = append(labels, wanted)
		case (kind == "state" || kind == "status") && slices.Contains(sandbox.AllStates, sandbox.State(wanted)):
			query.Add("state", wanted)
		case kind == "state" || kind == "status":
			return nil, fmt.Errorf("a state is running, paused or lost, not %q", wanted)
		case kind == "template" && !query.Has(kind):
			query.Set(kind, wanted)
		default:
			return nil, fmt.Errorf("--filter takes labels, states and one template, not %q", filter)
		}
	}
	query.Set("metadata", pairs.Encode())
	query.Set("state", cmp.Or(strings.Join(query["state"], ","), states))
	all, err := getAll[httpapi.Listed](ctx, c, "/v2/sandboxes", query)
	return slices.DeleteFunc(all, func(s httpapi.Listed) bool {
		return slices.ContainsFunc(labels, func(label string) bool {
			key, wanted, exact := strings.Cut(label, "=")
			value, has := s.Metadata[key]
			return !has || exact && value != wanted
		})
	}), err
}

// atOnce is how many sandboxes one command works on at a time.
const atOnce = 8

// selectionCommand does one thing to the sandboxes that are named or filtered, and goes on past a failure. states are those that it suits.
func (a *app) selectionCommand(name, short, states string, act func(*client, context.Context, string) error) *cobra.Command {
	cmd := &cobra.Command{Use: name + " ID... | --filter FILTER", Short: short}
	chosen := addFilterFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		ctx, api, filtered := cmd.Context(), a.api(), len(*chosen) > 0
		if filtered == (len(names) > 0) {
			return fmt.Errorf("%s takes either IDs or --filter", name)
		}
		if filtered {
			found, err := chosen.list(ctx, api, states)
			if err != nil {
				return err
			}
			for _, s := range found {
				names = append(names, s.SandboxID)
			}
		}
		// All are completed first, or a prefix could become unique because its other match has just been killed.
		failures := make([]error, len(names))
		for i := range names {
			names[i], failures[i] = fullID(ctx, api, names[i])
		}
		var work errgroup.Group
		work.SetLimit(atOnce)
		for i, id := range names {
			work.Go(func() error {
				if failures[i] == nil && ctx.Err() == nil {
					if failures[i] = act(api, ctx, id); failures[i] == nil && filtered {
						fmt.Println(id)
					}
				}
				return nil
			})
		}
		return errors.Join(work.Wait(), errors.Join(failures...), ctx.Err())
	}
	return cmd
}
