package daemon

import (
	"context"

	"agentenv/internal/service"
	"agentenv/internal/volumes"
)

func (n *Node) openVolumes(context.Context) error {
	catalog, err := volumes.Open(sharedTable(n, volumes.Table(n.DB)), n.Teams.Quota)
	n.VolumeService = &service.Volumes{Catalog: catalog, Files: n.Volumes, DefaultSizeMiB: n.Settings.Volumes.SizeMiB}
	if c := n.cluster; c != nil {
		n.VolumeService.View, n.VolumeService.Peers, n.VolumeService.Ready = c.view, c.peers, c.session.Ready
	}
	return err
}
