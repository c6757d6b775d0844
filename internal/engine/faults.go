package engine

import "agentenv/internal/fault"

// The steps at which tests inject faults. Each is named for what has just been done.
var (
	atFrozen    = fault.New("capture.frozen")
	atStopped   = fault.New("capture.stopped")
	atSaved     = fault.New("capture.saved")
	atCommitted = fault.New("capture.committed")
	atSynced    = fault.New("capture.synced")

	atDropped = fault.New("reclaim.dropped")

	atAttached = fault.New("restore.attached")
	atLoaded   = fault.New("restore.loaded")
	atWoken    = fault.New("restore.woken")
)

// orFault returns the error of a step, or if that has succeeded any fault that is injected after it.
func orFault(err error, at fault.Point) error {
	if err != nil {
		return err
	}
	return at.Reach()
}
