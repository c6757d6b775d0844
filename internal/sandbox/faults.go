package sandbox

import "agentenv/internal/fault"

// The steps of the lifecycle at which tests inject faults. Each is named for what has just been done.
var (
	atFrozen    = fault.New("capture.frozen")
	atStopped   = fault.New("capture.stopped")
	atSaved     = fault.New("capture.saved")
	atCommitted = fault.New("capture.committed")
	atSynced    = fault.New("capture.synced")

	atAttached = fault.New("restore.attached")
	atLoaded   = fault.New("restore.loaded")
	atWoken    = fault.New("restore.woken")

	atListed  = fault.New("gc.listed")
	atDeleted = fault.New("gc.deleted")
)

// then lets a fault follow a step that has succeeded.
func then(err error, at fault.Point) error {
	if err != nil {
		return err
	}
	return at.Reach()
}
