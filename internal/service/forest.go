package service

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/history"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
)

// A Tree has at most so many nodes and other roots.
const maxTreeNodes, maxRoots = 5000, 100

// The states that only a TreeNode has.
const stateEnded, stateSnapshot = "ended", "snapshot"

// TreeNode is a sandbox or a snapshot. Its parent is what it was forked, taken or created from.
type TreeNode struct {
	// ID is a snapshot's reference.
	ID       string `json:"id"`
	ParentID string `json:"parentID,omitempty"`
	// State is a sandbox's own, or ended, or snapshot. Of an ancestor that ended long ago, nothing else is known.
	State    string            `json:"state"`
	Template string            `json:"template,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`
	// At is when it last started, or was taken.
	At time.Time `json:"at,omitzero"`

	// from is the snapshot that a sandbox was created from.
	from     string
	children []*TreeNode
}

// TreeRoot sums up one tree.
type TreeRoot struct {
	ID       string    `json:"id"`
	Template string    `json:"template,omitempty"`
	Size     int       `json:"size"`
	Latest   time.Time `json:"latest,omitzero"`
}

// Tree is one tree of a team's, with the roots of those that have branches, the latest first.
type Tree struct {
	// Nodes has each parent before its children. It is shorter than the root's Size if it has been cut.
	Nodes []*TreeNode `json:"nodes"`
	Size  int         `json:"size"`
	Roots []TreeRoot  `json:"roots"`
}

// Forest shows how a team's sandboxes and snapshots descend from each other.
type Forest struct {
	Histories *Histories
	Catalog   *templates.Catalog
}

func (f *Forest) gather(ctx context.Context, team string) map[string]*TreeNode {
	h, nodes := f.Histories, map[string]*TreeNode{}
	others := AskOthers[[]history.Ending](ctx, h, cluster.CallEndings, team)
	deletion := h.Teams.Deletions()[team]
	for _, e := range slices.Concat(append(others, h.Store.Recent(team))...) {
		if !deletion.Covers(e.StartedAt) {
			nodes[e.ID] = &TreeNode{ID: e.ID, ParentID: e.ParentID, State: stateEnded, Template: cmp.Or(e.Alias, e.TemplateID), Metadata: e.Metadata, At: e.StartedAt, from: e.Start}
		}
	}
	ancestor := func(id, parent string) {
		if id != "" && nodes[id] == nil {
			nodes[id] = &TreeNode{ID: id, State: stateEnded}
		}
		if id != "" && nodes[id].ParentID == "" {
			nodes[id].ParentID = parent
		}
	}
	for s := range h.Directory.Select(sandbox.Query{Team: team}) {
		nodes[s.ID] = &TreeNode{ID: s.ID, ParentID: s.ParentID, State: string(s.State), Template: cmp.Or(s.Alias, s.TemplateID), Metadata: s.Metadata, At: s.StartedAt, from: s.Start}
		parent := ""
		for _, part := range s.Lineage {
			ancestor(part.Sandbox, parent)
			parent = part.Sandbox
		}
	}
	snapshots := map[string]string{}
	for _, t := range f.Catalog.List(auth.Caller{Team: team}) {
		for _, b := range t.Builds {
			if id := t.Reference(b.Label()); b.SandboxID != "" && t.Team == team {
				nodes[id], snapshots[b.Snapshot] = &TreeNode{ID: id, ParentID: b.SandboxID, State: stateSnapshot, Metadata: b.Metadata, At: b.CreatedAt}, id
			}
		}
	}
	for _, n := range slices.Collect(maps.Values(nodes)) {
		n.ParentID = cmp.Or(n.ParentID, snapshots[n.from])
		ancestor(n.ParentID, "")
	}
	return nodes
}

// descend lists a tree by its levels.
func descend(root *TreeNode) []*TreeNode {
	all := []*TreeNode{root}
	for i := 0; i < len(all); i++ {
		// By ID, so that a resume does not move a node.
		slices.SortFunc(all[i].children, func(a, b *TreeNode) int { return cmp.Compare(a.ID, b.ID) })
		all = append(all, all[i].children...)
	}
	return all
}

// Tree returns the tree that has the node of, or without that the latest. Its Nodes are empty if there is none.
func (f *Forest) Tree(ctx context.Context, team, of string) Tree {
	nodes := f.gather(ctx, team)
	for _, n := range nodes {
		if parent := nodes[n.ParentID]; parent != nil {
			parent.children = append(parent.children, n)
		}
	}
	tree := Tree{Nodes: []*TreeNode{}, Roots: []TreeRoot{}}
	for _, n := range nodes {
		if n.ParentID != "" || n.children == nil && n.ID != of {
			continue
		}
		all := descend(n)
		root := TreeRoot{ID: n.ID, Size: len(all)}
		for _, member := range all {
			if root.Template = cmp.Or(root.Template, member.Template); member.At.After(root.Latest) {
				root.Latest = member.At
			}
			if member.ID == of {
				tree.Nodes = all
			}
		}
		tree.Roots = append(tree.Roots, root)
	}
	slices.SortFunc(tree.Roots, func(a, b TreeRoot) int { return cmp.Or(b.Latest.Compare(a.Latest), cmp.Compare(a.ID, b.ID)) })
	if of == "" && len(tree.Roots) > 0 {
		tree.Nodes = descend(nodes[tree.Roots[0].ID])
	}
	tree.Size = len(tree.Nodes)
	tree.Nodes, tree.Roots = tree.Nodes[:min(tree.Size, maxTreeNodes)], tree.Roots[:min(len(tree.Roots), maxRoots)]
	for _, n := range tree.Nodes {
		n.Metadata = history.ShortLabels(n.Metadata)
	}
	return tree
}
