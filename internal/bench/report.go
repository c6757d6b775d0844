// Package bench measures a running server through its API, beside the bare VMM driven in the ordinary way.
package bench

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"agentenv/vmunit"
)

// Report is the outcome of a run.
type Report struct {
	VMM        vmunit.Identity `json:"vmm"`
	Supervisor string          `json:"supervisor"`
	Host       string          `json:"host"`
	Template   string          `json:"template"`
	Rows       []*Row          `json:"rows"`
	Ratios     []Ratio         `json:"ratios"`
}

// Row is one figure.
type Row struct {
	Name    string  `json:"name"`
	Unit    string  `json:"unit"`
	Samples int     `json:"samples"`
	P50     float64 `json:"p50"`
	P95     float64 `json:"p95"`
	P99     float64 `json:"p99"`
	// Parts has the median of each part of a time. Ours includes the time that the VMM and the guest waited for the store.
	Parts map[string]float64 `json:"parts,omitempty"`

	values map[string][]float64 // by part; the whole is under ""
}

// Ratio compares the medians of two rows.
type Ratio struct {
	Of    string  `json:"of"`
	To    string  `json:"to"`
	Value float64 `json:"value"`
}

var partNames = []string{"ours", "vmm", "guest", "fsync"}

func percentile(values []float64, p float64) float64 {
	return slices.Sorted(slices.Values(values))[int(math.Ceil(p/100*float64(len(values))))-1]
}

func (r *Report) find(name string) *Row {
	if i := slices.IndexFunc(r.Rows, func(row *Row) bool { return row.Name == name }); i >= 0 {
		return r.Rows[i]
	}
	return nil
}

func (r *Report) add(name, unit string, value float64) *Row {
	row := r.find(name)
	if row == nil {
		row = &Row{Name: name, Unit: unit, values: map[string][]float64{}}
		r.Rows = append(r.Rows, row)
	}
	row.values[""] = append(row.values[""], value)
	all := row.values[""]
	row.Samples = len(all)
	row.P50 = percentile(all, 50)
	row.P95 = percentile(all, 95)
	row.P99 = percentile(all, 99)
	return row
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func (r *Report) addTime(name string, d time.Duration) *Row {
	return r.add(name, "ms", milliseconds(d))
}

func (r *Report) addSplit(name string, s split) {
	row := r.addTime(name, s.total)
	row.Parts = map[string]float64{}
	for i, d := range []time.Duration{s.ours(), s.vmm, s.guest, s.fsync} {
		row.values[partNames[i]] = append(row.values[partNames[i]], milliseconds(d))
		row.Parts[partNames[i]] = percentile(row.values[partNames[i]], 50)
	}
}

func (r *Report) compare(of, to string) {
	if a, b := r.find(of), r.find(to); a != nil && b != nil {
		r.Ratios = append(r.Ratios, Ratio{of, to, a.P50 / cmp.Or(b.P50, 1)})
	}
}

// Print writes the report as tables.
func (r *Report) Print(w io.Writer) error {
	kind := "with KVM"
	if r.VMM.Emulated {
		kind = "in software emulation, whose times say nothing of KVM"
	}
	fmt.Fprintf(w, "%s %s %s; %s supervisor\n%s\n%s\n\n", r.VMM.VMM, r.VMM.Version, kind, r.Supervisor, r.Host, r.Template)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\tUNIT\tN\tP50\tP95\tP99\t%s\n", strings.ToUpper(strings.Join(partNames, "\t")))
	for _, row := range r.Rows {
		fmt.Fprintf(table, "%s\t%s\t%d\t%.1f\t%.1f\t%.1f", row.Name, row.Unit, row.Samples, row.P50, row.P95, row.P99)
		for _, part := range partNames {
			fmt.Fprint(table, "\t")
			if row.Parts != nil {
				fmt.Fprintf(table, "%.1f", row.Parts[part])
			}
		}
		fmt.Fprintln(table)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Fprintln(w)
	for _, ratio := range r.Ratios {
		fmt.Fprintf(w, "%.2f×  %s, against %s\n", ratio.Value, ratio.Of, ratio.To)
	}
	return nil
}
