package cluster_test

import (
	"testing"
	"time"

	"agentenv/internal/admission"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/cluster/mirror"
	"agentenv/internal/sandbox"
	"agentenv/internal/testkit/fakeetcd"
)

// TestVersion1StillReads has what the first release wrote to etcd. A later format adds a case, and changes none.
func TestVersion1StillReads(t *testing.T) {
	server := fakeetcd.New()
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
		server.Put("/p/"+name, value)
	}
	client, _ := server.Connect()
	view := cluster.NewView(mirror.New(client, "/p"), "self")
	go view.Run(t.Context())
	if err := view.Sync(); err != nil {
		t.Fatal(err)
	}
	want := membership.Info{ID: "n", Name: "a", Address: "a:1", State: "draining", VMM: "v", Room: admission.Room{
		Capacity: admission.Load{Sandboxes: 4, MemoryMiB: 9}, Memory: admission.Memory{TotalMiB: 2, AvailableMiB: 1},
	}}
	state, nodes := view.State, membership.NewNodes(view).List()
	n := state.Nodes["n"]
	if len(nodes) != 1 || nodes[0] != want || n.Lease != 20*time.Second || n.Witnesses[0] != (cluster.Witness{ID: "j", Address: "j:1"}) || !n.Held["safe"] {
		t.Errorf("the nodes read as %+v", nodes)
	}
	if s := state.Report(state.Sandboxes["s"]); s.State != sandbox.Lost || s.Snapshot != "safe" || s.Epoch != 3 || s.VCPUs != 2 || s.Saved.At.Year() != 2026 || s.Node != "b" {
		t.Errorf("the sandbox reads as %+v", s)
	}
	if state.Format != (cluster.Format{Version: 1, ID: "ours"}) || state.Builders["t"].Node != "n" || n.Presence.Session != 7 {
		t.Error("the format, the builder or the session does not read")
	}
}
