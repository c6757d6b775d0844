package cli

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"golang.org/x/term"

	"agentenv/internal/guest"
	"agentenv/internal/service"
)

// sampleInterval is how often guests measure themselves.
const sampleInterval = 5 * time.Second

type usage struct {
	SandboxID string `json:"sandboxID"`
	Template  string `json:"template"`
	// Sample is zero if the guest has none yet, or does not answer.
	Sample guest.Sample `json:"sample,omitzero"`
	// Host is nil if the sandbox has just stopped.
	Host *service.Cost `json:"host,omitempty"`
}

func (u usage) row() []any {
	inside, outside := []any{"-", "-", "-"}, []any{"-", "-", "-"}
	if s := u.Sample; s.Unix != 0 {
		inside = []any{fmt.Sprintf("%.0f%%", s.CPUUsedPct), humanBytes(s.MemUsed) + " / " + humanBytes(s.MemTotal), humanBytes(s.DiskUsed) + " / " + humanBytes(s.DiskTotal)}
	}
	if h := u.Host; h != nil {
		outside = []any{humanBytes(h.MemoryBytes), humanBytes(h.SwappedBytes), humanBytes(h.StoredBytes)}
		if h.Asleep {
			inside[0] = "asleep"
		}
	}
	return slices.Concat([]any{u.SandboxID, u.Template}, inside, outside)
}

func (c *client) usage(ctx context.Context) ([]usage, error) {
	running, err := filters{}.list(ctx, c, "running")
	all := make([]usage, len(running))
	var g errgroup.Group
	g.SetLimit(32)
	for i, s := range running {
		all[i] = usage{SandboxID: s.SandboxID, Template: cmp.Or(s.Alias, s.TemplateID)}
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, sampleInterval)
			defer cancel()
			all[i].Host, _ = get[*service.Cost](ctx, c, sandboxPath(s.SandboxID, "/cost"))
			path := sandboxPath(s.SandboxID, fmt.Sprint("/metrics?start=", time.Now().Add(-time.Minute).Unix()))
			if samples, _ := get[[]guest.Sample](ctx, c, path); len(samples) > 0 {
				all[i].Sample = samples[len(samples)-1]
			}
			return nil
		})
	}
	_ = g.Wait()
	slices.SortStableFunc(all, func(a, b usage) int { return cmp.Compare(b.Sample.CPUUsedPct, a.Sample.CPUUsedPct) })
	return all, err
}

func topCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "top", Short: "Show what running sandboxes use, the busiest first", Args: cobra.NoArgs,
		Long: "Show the CPU, memory and disk that running sandboxes use, as their guests measure it,\n" +
			"and the RAM, swap and disk space that each one alone takes of the host. On a terminal it refreshes until Ctrl-C.",
	}
	asJSON, once := cmd.Flags().Bool("json", false, "print JSON, once"), cmd.Flags().Bool("once", false, "do not refresh")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		const titles = "ID,TEMPLATE,CPU,MEMORY,DISK,HOST RAM,SWAP,STORED"
		for ctx, api := cmd.Context(), a.api(); ; {
			all, err := api.usage(ctx)
			switch {
			case ctx.Err() != nil:
				return nil //nolint:nilerr // Ctrl-C is how it ends
			case err != nil:
				return err
			case *asJSON || *once || !isTerminal(os.Stdout):
				return printList(&listFlags{json: *asJSON}, titles, all, usage.row)
			}
			screen := bytes.NewBufferString(fmt.Sprintf("\x1b[H\x1b[2J%d running at %s\n", len(all), localTime(time.Now())))
			if _, height, _ := term.GetSize(int(os.Stdout.Fd())); height > 3 {
				all = all[:min(len(all), height-3)]
			}
			_ = printTable(screen, titles, all, usage.row) // a buffer takes everything
			fmt.Print(screen)
			select {
			case <-ctx.Done():
			case <-time.After(sampleInterval):
			}
		}
	}
	return cmd
}
