package snapshots

import (
	"agentenv/internal/durable"
	"agentenv/internal/fault"
)

// The steps of the store at which tests inject faults.
var (
	manifestFiles = durable.NewKind("manifest")
	stubFiles     = durable.NewKind("stub")

	atLayerCreate  = fault.New("layer.create")
	atLayerWrite   = fault.New("layer.write")
	atLayerIndex   = fault.New("layer.index")
	atLayerSync    = fault.New("layer.sync")
	atLayerSyncDir = fault.New("layer.syncdir")

	atLayerOpen = fault.New("view.open")
	atWarm      = fault.New("view.warm")

	atMergeWrite     = fault.New("compact.write")
	atMerged         = fault.New("compact.merged")
	atRewritten      = fault.New("compact.rewritten")
	atManifestRemove = fault.New("delete.manifest")
	atLayerRemove    = fault.New("delete.layer")
)
