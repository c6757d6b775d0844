package cluster

import (
	"testing"
	"time"

	"agentenv/internal/sandbox"
)

// TestVersion1StillReads has what the first release wrote to etcd. A later format adds a case, and changes none.
func TestVersion1StillReads(t *testing.T) {
	c := &Cluster{id: "self"}
	c.followAll()
	for name, value := range map[string]string{
		"meta/format":    `{"version":1,"id":"ours"}`,
		"nodes/n":        `{"name":"a","address":"a:1","lease":20000000000,"jury":[{"id":"j","address":"j:1"}]}`,
		"nodes/old":      `{"name":"b","address":"","lease":0,"removed":true}`,
		"alive/n":        `{"session":7,"vmm":"v","capacity":{"sandboxes":4,"vcpus":0,"memoryMiB":9},"totalMiB":2,"availableMiB":1}`,
		"draining/n":     `true`,
		"snapshots/safe": `{"document":{"hash":"0000000000000000000000000000000000000000000000000000000000000000","size":5},"vmm":"v"}`,
		"holds/safe/n":   `true`,
		"builders/t":     `{"node":"n","at":"2026-01-01T00:00:00Z"}`,
		"sandboxes/s": `{"node":"old","sandbox":{"id":"s","state":"paused","team":"t","snapshot":"unsent","epoch":3},
			"earlier":{"Snapshot":"safe","at":"2026-01-01T00:00:00Z","Shape":{"vcpus":2}},"sum":1}`,
	} {
		c.applyLocked(name, []byte(value), 1)
	}
	want := Info{ID: "n", Name: "a", Address: "a:1", State: "draining", VMM: "v", Room: sandbox.Room{
		Capacity: sandbox.Load{Sandboxes: 4, MemoryMiB: 9}, Memory: sandbox.Memory{TotalMiB: 2, AvailableMiB: 1},
	}}
	n := c.state.nodes["n"]
	if nodes := c.Nodes(); len(nodes) != 1 || nodes[0] != want || n.Lease != 20*time.Second || n.Jury[0] != (Juror{"j", "j:1"}) || !n.held["safe"] {
		t.Errorf("the nodes read as %+v", nodes)
	}
	if s := c.state.view(c.state.sandboxes["s"]); s.State != sandbox.Lost || s.Snapshot != "safe" || s.Epoch != 3 || s.VCPUs != 2 || s.Saved.At.Year() != 2026 || s.Node != "b" {
		t.Errorf("the sandbox reads as %+v", s)
	}
	if c.state.format != (format{1, "ours"}) || !c.HasBuilder("t") || !c.Answer(Question{"n", 7}) || c.Answer(Question{"n", 8}) {
		t.Error("the format, the builder or the session does not read")
	}
}
