package cli

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/daemon"
)

const keysPath = "/api-keys"

// manager is api, but prefers the local socket where that can be reached: the key from agentenv env may not manage anything.
func (a *app) manager(ctx context.Context) *client {
	api := a.api()
	if _, err := os.Stat(a.settings.Socket(daemon.AdminRole)); err != nil || api.key == "" {
		return api
	}
	if status, err := get[httpapi.Status](ctx, a.admin(), httpapi.AdminStatus); err == nil && servesAt(status, api.base) {
		return a.admin()
	}
	return api
}

func servesAt(status httpapi.Status, base string) bool {
	u, err := url.Parse(base)
	if err != nil {
		return false
	}
	everywhere := slices.Contains([]string{"[::]:" + u.Port(), "0.0.0.0:" + u.Port()}, status.Listen)
	return u.Host == status.Listen || everywhere && u.Hostname() == "127.0.0.1" || status.Domain != "" && u.Hostname() == "api."+status.Domain
}

// addQuotaFlags returns a function that applies those of the flags that were given.
func addQuotaFlags(cmd *cobra.Command) func(auth.Quota) auth.Quota {
	var q auth.Quota
	fields := map[string]*int{}
	for _, flag := range []struct {
		name, usage string
		field       *int
	}{
		{"sandboxes", "running sandboxes", &q.Sandboxes}, {"cpus", "CPUs of those together", &q.VCPUs},
		{"memory-mib", "memory of those together", &q.MemoryMiB}, {"stored-mib", "disk space of sandboxes, snapshots and templates", &q.StoredMiB},
		{"volume-mib", "size of volumes together", &q.VolumeMiB},
		{"builds", "template builds at once", &q.Builds}, {"lifetime-seconds", "time that a sandbox may run without a pause", &q.LifetimeSeconds},
		{"requests-per-second", "control requests", &q.RequestsPerSecond},
	} {
		cmd.Flags().Int(flag.name, 0, "the most "+flag.usage+"; 0 is no limit")
		fields[flag.name] = flag.field
	}
	return func(old auth.Quota) auth.Quota {
		q = old
		for name, field := range fields {
			if cmd.Flags().Changed(name) {
				*field, _ = cmd.Flags().GetInt(name)
			}
		}
		return q
	}
}

func ofLimit[N int | int64](used N, limit int) string {
	if limit == 0 {
		return fmt.Sprint(used)
	}
	return fmt.Sprintf("%d/%d", used, limit)
}

func teamCommand(a *app) *cobra.Command {
	create := &cobra.Command{Use: "create NAME", Short: "Make a team", Args: cobra.ExactArgs(1)}
	first := addQuotaFlags(create)
	create.RunE = func(cmd *cobra.Command, args []string) error {
		return a.manager(cmd.Context()).do(cmd.Context(), http.MethodPost, "/teams", auth.Team{Name: args[0], Quota: first(auth.Quota{})})
	}
	quota := &cobra.Command{Use: "quota NAME", Short: "Change the given limits of a team", Args: cobra.ExactArgs(1)}
	change := addQuotaFlags(quota)
	quota.RunE = func(cmd *cobra.Command, args []string) error {
		c := a.manager(cmd.Context())
		teams, err := get[[]httpapi.Team](cmd.Context(), c, "/teams")
		if err != nil {
			return err
		}
		at := slices.IndexFunc(teams, func(t httpapi.Team) bool { return t.Name == args[0] })
		if at < 0 {
			return auth.NoTeam(args[0])
		}
		return c.do(cmd.Context(), http.MethodPut, "/teams/"+args[0]+"/quota", change(teams[at].Quota))
	}
	ls := &cobra.Command{Use: "ls", Short: "List teams, with their use and limits", Args: cobra.NoArgs}
	form := addListFlags(ls)
	ls.RunE = func(cmd *cobra.Command, _ []string) error {
		teams, err := get[[]httpapi.Team](cmd.Context(), a.manager(cmd.Context()), "/teams")
		if err != nil {
			return err
		}
		return printList(form, "NAME,SANDBOXES,CPUS,MEMORY MIB,STORED MIB,VOLUME MIB", teams, func(t httpapi.Team) []any {
			used, q := t.Running, t.Quota
			return []any{t.Name, ofLimit(used.Sandboxes, q.Sandboxes), ofLimit(used.VCPUs, q.VCPUs), ofLimit(used.MemoryMiB, q.MemoryMiB), ofLimit(t.StoredMiB, q.StoredMiB),
				ofLimit(t.VolumeMiB, q.VolumeMiB)}
		})
	}
	rm := &cobra.Command{Use: "rm NAME", Short: "Delete a team with its keys, sandboxes, snapshots, templates, secrets and volumes", Args: cobra.ExactArgs(1)}
	rm.RunE = func(cmd *cobra.Command, args []string) error {
		return a.manager(cmd.Context()).do(cmd.Context(), http.MethodDelete, "/teams/"+url.PathEscape(args[0]), nil)
	}
	return parentCommand("team", "Make, list and delete teams, and set their quotas", create, quota, ls, rm)
}

func keyCommand(a *app) *cobra.Command {
	var k auth.Key
	create := &cobra.Command{Use: "create", Short: "Make an API key and print it, which happens only this once", Args: cobra.NoArgs}
	create.Flags().StringVar((*string)(&k.Role), "role", string(auth.Member), "admin, member or read-only")
	create.Flags().StringVar(&k.Name, "name", "", "what it is for")
	life := create.Flags().Duration("expires-in", 0, "how long it works, such as 720h (default: for good)")
	create.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("expires-in") {
			k.ExpiresAt = time.Now().UTC().Add(*life)
		}
		key, err := post[httpapi.NewKey](cmd.Context(), a.manager(cmd.Context()), keysPath, k)
		if err == nil {
			fmt.Println(key.Secret)
		}
		return err
	}
	ls := &cobra.Command{Use: "ls", Short: "List a team's keys", Args: cobra.NoArgs}
	form := addListFlags(ls)
	ls.RunE = func(cmd *cobra.Command, _ []string) error {
		keys, err := get[[]auth.Key](cmd.Context(), a.manager(cmd.Context()), keysPath+"?team="+url.QueryEscape(k.Team))
		if err != nil {
			return err
		}
		return printList(form, "ID,ENDS IN,ROLE,NAME,CREATED,EXPIRES", keys, func(k auth.Key) []any {
			expires := "-"
			if !k.ExpiresAt.IsZero() {
				expires = localTime(k.ExpiresAt)
			}
			return []any{k.ID, k.Hint, k.Role, k.Name, localTime(k.CreatedAt), expires}
		})
	}
	for _, cmd := range []*cobra.Command{create, ls} {
		cmd.Flags().StringVar(&k.Team, "team", "", "the `team` (default: your own)")
	}
	return parentCommand("key", "Make, list and revoke API keys", create, ls,
		a.eachCommand("revoke", "Revoke keys by their IDs", func(_ *client, ctx context.Context, id string) error {
			return a.manager(ctx).do(ctx, http.MethodDelete, keysPath+"/"+url.PathEscape(id), nil)
		}))
}
