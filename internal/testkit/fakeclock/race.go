//go:build race

package fakeclock

import "runtime"

// The race detector crashes if two threads fire timers of one fake clock at once (https://go.dev/issue/78156).
// It finds races on one thread as well.
func init() {
	runtime.GOMAXPROCS(1)
	raceDetector = true
}
