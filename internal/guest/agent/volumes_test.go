package agent

import (
	"slices"
	"testing"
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
