package templates

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestEachTagStaysWithTheBuildThatLastTookIt(t *testing.T) {
	for seed := range uint64(200) {
		rng, owners := rand.New(rand.NewPCG(seed, 0)), map[string]string{}
		var template Template
		for n := range 40 {
			tag, build := fmt.Sprint("t", rng.IntN(5)), Build{ID: fmt.Sprint(n), Built: []*Built{nil, {}}[rng.IntN(2)]}
			if len(template.Builds) > 0 && rng.IntN(3) == 0 {
				build = template.Builds[rng.IntN(len(template.Builds))]
			}
			if rng.IntN(5) == 0 {
				template = template.without([]string{tag})
				delete(owners, tag)
			} else {
				build.Tags, owners[tag] = append(slices.Clone(build.Tags), tag), build.ID
				template, _ = template.With(build)
			}
			tags, untagged := 0, 0
			for _, b := range template.Builds {
				if tags += len(b.Tags); len(b.Tags) == 0 {
					untagged++
				}
				if slices.ContainsFunc(b.Tags, func(tag string) bool { return owners[tag] != b.ID }) || b.Built == nil && len(b.Tags) == 0 {
					t.Fatalf("seed %d: %+v, though %v", seed, b, owners)
				}
			}
			if tags != len(owners) || untagged > maxUntagged {
				t.Fatalf("seed %d: %+v, though %v", seed, template.Builds, owners)
			}
		}
	}
}
