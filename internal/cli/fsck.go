package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/daemon"
	"agentenv/internal/fsck"
	"agentenv/internal/records"
	"agentenv/snapshots"
)

func fsckCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "fsck", Short: "Check the data folder, and name what is damaged and whom it affects", Args: cobra.NoArgs,
		Long: "Read every record, and every snapshot, layer, image and volume that those refer to. The server may be running.\nThe status is 1 if damage remains.",
	}
	repair := cmd.Flags().Bool("repair", false, "make again what can be: blanks, templates that are only an image, cached data")
	discard := cmd.Flags().Bool("discard-records", false, "delete damaged records, and with them their sandboxes, templates or keys, so that the server can start")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		report, err := a.check(cmd.Context())
		if err == nil && len(report.Findings) > 0 && (*repair || *discard) {
			printFindings(os.Stderr, report)
			if err = step("Repairing", func() error { return a.repair(cmd.Context(), report, *repair, *discard) }); err == nil {
				report, err = a.check(cmd.Context())
			}
		}
		if err != nil {
			return err
		}
		if *asJSON {
			err = printJSON(report)
		} else {
			printFindings(os.Stdout, report)
		}
		if err == nil && len(report.Findings) > 0 {
			return exitCode(1)
		}
		return err
	}
	return cmd
}

func printFindings(w io.Writer, report fsck.Report) {
	for _, f := range report.Findings {
		fmt.Fprintf(w, "%s\n  affects: %s\n", strings.ReplaceAll(f.Damage, "\n", "; "), plain(strings.Join(f.Affects, ", ")))
		if f.Repairable {
			fmt.Fprintln(w, "  agentenv fsck --repair mends this")
		}
	}
	var counts []string
	for _, kind := range slices.Sorted(maps.Keys(report.Checked)) {
		counts = append(counts, fmt.Sprintf("%s: %d", kind, report.Checked[kind]))
	}
	fmt.Fprintf(w, "%d damaged (%s)\n", len(report.Findings), strings.Join(counts, ", "))
}

// check reports only damage that two readings of the records agree on, since a running server deletes things meanwhile.
func (a *app) check(ctx context.Context) (fsck.Report, error) {
	folder := fsck.Open(a.settings.DataDir)
	folder.MasterKeys = daemon.MasterKeys(&a.settings)
	once := func() (fsck.Report, error) {
		stored, err := a.readRecords(ctx)
		if err != nil {
			return fsck.Report{}, err
		}
		folder.SlotLayers, _ = snapshots.NewClient(a.settings.Socket(daemon.StoreRole), a.settings.RunDir).SlotLayers(ctx) // it need not be running
		return folder.Check(ctx, stored)
	}
	first, err := once()
	if err != nil || len(first.Findings) == 0 {
		return first, err
	}
	second, err := once()
	second.Findings = slices.DeleteFunc(second.Findings, func(f fsck.Finding) bool {
		return !slices.ContainsFunc(first.Findings, func(other fsck.Finding) bool { return other.Damage == f.Damage })
	})
	return second, err
}

// readRecords reads a copy from the server, or the file itself if no server can give one.
func (a *app) readRecords(ctx context.Context) (*fsck.Records, error) {
	path := a.settings.Data(daemon.RecordsFile)
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	if resp, err := a.admin().send(ctx, http.MethodGet, httpapi.AdminRecords, nil); err == nil {
		defer resp.Body.Close()
		copied, err := os.CreateTemp("", "agentenv-records-")
		if err != nil {
			return nil, err
		}
		defer os.Remove(copied.Name())
		_, err = io.Copy(copied, resp.Body)
		if err := errors.Join(err, copied.Close()); err != nil {
			return nil, fmt.Errorf("copy the records: %w", err)
		}
		path = copied.Name()
	}
	db, err := records.Open(path)
	if err != nil {
		return nil, err
	}
	defer db.Close()
	return fsck.ReadRecords(db)
}

func (a *app) repair(ctx context.Context, report fsck.Report, derived, discard bool) (err error) {
	if err := a.deleteRecords(ctx, discard); err != nil || !derived {
		return err
	}
	for _, path := range report.Spans {
		err = errors.Join(err, os.Remove(path))
	}
	if err != nil || report.Spares == nil {
		return err
	}
	stop, err := a.ensureServer(ctx)
	if err != nil {
		return err
	}
	return errors.Join(a.admin().do(ctx, http.MethodPost, httpapi.AdminForget, report.Spares), stop())
}

// deleteRecords removes the damaged ones that can be made again, or all damaged ones.
func (a *app) deleteRecords(ctx context.Context, all bool) error {
	stored, err := a.readRecords(ctx)
	if err != nil || stored.Damaged == nil {
		return err
	}
	db, err := records.Open(a.settings.Data(daemon.RecordsFile))
	if errors.Is(err, records.ErrLocked) {
		return errors.New("records can be deleted only while the API service is stopped: systemctl stop agentenv.socket agentenv")
	} else if err != nil {
		return err
	}
	defer db.Close()
	for _, r := range stored.Damaged {
		if all || r.Derived {
			err = errors.Join(err, r.Delete(db))
		}
	}
	return err
}
