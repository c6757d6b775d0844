package agent

import (
	"slices"
	"testing"

	"agentenv/internal/guest"
)

func TestFindPlaces(t *testing.T) {
	const mountinfo = `22 1 0:20 / / rw shared:1 - overlay overlay rw
40 22 0:41 / /mnt/a\040b rw shared:9 - nfs 10.0.0.1:/one rw,port=20490,mountport=20490
41 22 0:42 / /mnt/other rw - nfs 10.0.0.1:/one rw,port=20491,mountport=20490
42 22 0:43 / /mnt/two rw - nfs 10.0.0.1:/two rw,port=20490
43 22 0:41 /below /bound rw - nfs 10.0.0.1:/one/below rw,port=20490
`
	if got, want := findPlaces(mountinfo, "10.0.0.1:/one", 20490), []place{{"0:41", "/bound"}, {"0:41", "/mnt/a b"}}; !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestMountsGoIfUnwantedOrInsideOneThatChanges(t *testing.T) {
	at := func(id, path string) guest.VolumeMount { return guest.VolumeMount{ID: id, Path: path} }
	var mounted []*volume
	for _, m := range []guest.VolumeMount{at("1", "/a"), at("2", "/a/inner"), at("3", "/ab"), at("4", "/new/inner"), at("5", "/c")} {
		mounted = append(mounted, &volume{VolumeMount: m})
	}
	var got []string
	for _, v := range unwanted(mounted, []guest.VolumeMount{at("2", "/a/inner"), at("3", "/ab"), at("4", "/new/inner"), at("6", "/c"), at("7", "/new")}) {
		got = append(got, v.ID)
	}
	if !slices.Equal(got, []string{"1", "2", "4", "5"}) {
		t.Errorf("got %v", got)
	}
}
