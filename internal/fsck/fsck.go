// Package fsck finds damage in a data folder, which may be in use, and says whom it affects.
package fsck

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"agentenv/imagecache"
	"agentenv/internal/guest/kernel"
	"agentenv/internal/secrets"
	"agentenv/snapshots"
)

// Finding is one damaged thing.
type Finding struct {
	Damage string `json:"damage"`
	// Affects has such words as "sandbox ID" and "template NAME".
	Affects []string `json:"affects"`
	// Repairable is set if all that it affects can be made again.
	Repairable bool `json:"repairable"`
}

// Report is the outcome of a check.
type Report struct {
	Findings []Finding `json:"findings"`
	// Checked counts what was read, by kind.
	Checked map[string]int `json:"checked"`
	// Spares are the damaged snapshots that can be made again, and Spans the damaged files of the image cache.
	Spares, Spans []string `json:"-"`
}

// Folder is a data folder under check. What has been read once is not read again.
type Folder struct {
	dir    string
	store  *snapshots.Checker
	images *imagecache.Checker
	// SlotLayers is what the store says of running VMs, if it runs.
	SlotLayers map[string][]string
	// MasterKeys open the secrets. By default they are the folder's own.
	MasterKeys secrets.MasterKeys

	imageDamage map[string]error
}

// Open returns the data folder at dir.
func Open(dir string) *Folder {
	return &Folder{
		dir: dir, store: snapshots.NewChecker(filepath.Join(dir, "snapshots")), images: imagecache.NewChecker(filepath.Join(dir, "images")),
		imageDamage: map[string]error{}, MasterKeys: secrets.MasterKeys{OwnFile: filepath.Join(dir, secrets.OwnKeyFile)},
	}
}

type findings map[string]*Finding

func (all findings) add(damage error, affects string, repairable bool) {
	f := cmp.Or(all[damage.Error()], &Finding{Damage: damage.Error(), Repairable: true})
	if all[f.Damage], f.Repairable = f, f.Repairable && repairable; !slices.Contains(f.Affects, affects) {
		f.Affects = append(f.Affects, affects)
	}
}

// Check reads everything that the records refer to. The rest is garbage, which the server deletes by itself.
func (f *Folder) Check(ctx context.Context, records *Records) (Report, error) {
	report, found := Report{Findings: []Finding{}, Checked: map[string]int{"records": records.count}}, findings{}
	for _, r := range records.Damaged {
		found.add(r, r.what, r.Derived)
	}
	users := slices.Clone(records.users)
	pins, err := f.images.Pins()
	if err != nil {
		found.add(err, "the pins", false)
	}
	for _, pin := range pins {
		users = append(users, user{name: "the pin " + pin.Name, images: []string{pin.Image}})
	}
	for _, u := range users {
		if u.snapshot != "" {
			report.Checked["snapshots"]++
		}
		if f.checkUser(ctx, u, found) {
			report.Spares = append(report.Spares, u.snapshot)
		}
	}
	for _, u := range users {
		for _, layer := range f.SlotLayers[u.slot] {
			if damage := f.store.Layers[layer]; damage != nil {
				found.add(damage, u.name, false)
			}
		}
	}
	f.checkSecrets(records, report, found)
	f.checkVolumes(ctx, records, report, found)
	report.Checked["spans"], report.Spans = f.images.Spans(ctx)
	for _, path := range report.Spans {
		found[path] = &Finding{path + " is damaged", []string{"the image cache"}, true}
	}
	report.Checked["layers"], report.Checked["images"] = len(f.store.Layers), len(f.imageDamage)
	for _, finding := range found {
		slices.Sort(finding.Affects)
		report.Findings = append(report.Findings, *finding)
	}
	slices.SortFunc(report.Findings, func(a, b Finding) int { return strings.Compare(a.Damage, b.Damage) })
	return report, ctx.Err()
}

// checkUser reports whether its snapshot is damaged and can be made again.
func (f *Folder) checkUser(ctx context.Context, u user, found findings) bool {
	var damage []error
	if u.snapshot != "" {
		var machine snapshots.Platform
		machine, damage = f.store.Snapshot(ctx, u.snapshot)
		u.images = append(u.images, machine.Image, machine.Modules)
	}
	for _, err := range damage {
		found.add(err, u.name, u.derived)
	}
	for _, id := range u.images {
		if _, seen := f.imageDamage[id]; !seen && id != "" {
			f.imageDamage[id] = f.images.Image(ctx, id)
		}
		if err := f.imageDamage[id]; err != nil {
			found.add(err, u.name, false)
		}
	}
	if u.kernel != "" {
		if _, err := os.Stat(filepath.Join(f.dir, "kernels", u.kernel, kernel.ImageFile)); err != nil {
			found.add(err, u.name, false)
		}
	}
	return damage != nil && u.derived
}
