package archive

import (
	"encoding/hex"
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"agentenv/internal/bucket"
	"agentenv/internal/cluster"
)

// TestVersion1StillReads has what the first release wrote. A later format adds a case, and changes none.
func TestVersion1StillReads(t *testing.T) {
	file := bucket.File{Hash: bucket.Hash{0xab}, Size: 1 << 20}
	text := strings.NewReplacer("HASH", "ab"+strings.Repeat("0", 62)).Replace
	want := []Part{{"snapshots/layers/low", file}, {"images/local/layers/tar.data", file}}
	var d document
	if err := json.Unmarshal([]byte(text(`{"version":1,"snapshot":{"id":"s","manifest":{"version":1},"layers":{"low":{"hash":"HASH","size":1048576}}},
		"images":[{"id":"i","files":{"local/layers/tar.data":{"hash":"HASH","size":1048576}}}]}`)), &d); err != nil ||
		!slices.Equal(d.parts(), want) || d.Snapshot.ID != "s" || d.Snapshot.Manifest == nil || d.Images[0].ID != "i" {
		t.Errorf("the document reads as %+v, %v", d, err)
	}
	var s Stored
	if err := json.Unmarshal([]byte(text(`{"document":{"hash":"HASH","size":1048576},"vmm":"v","parts":[{"path":"snapshots/layers/low","hash":"HASH","size":1048576}]}`)), &s); err != nil ||
		s.Upload != (cluster.Upload{Document: file, VMM: "v"}) || !slices.Equal(s.Parts, want[:1]) {
		t.Errorf("the record reads as %+v, %v", s, err)
	}
	if got := hex.EncodeToString(file.Stub()); got != text("41454e565354554201000000HASH00001000000000004066f365") || file.Hash.Key() != text("chunks/HASH") {
		t.Errorf("a stub is %s, and a chunk's key %s", got, file.Hash.Key())
	}
}
