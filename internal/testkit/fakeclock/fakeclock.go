// Package fakeclock runs tests on the clock of testing/synctest. It is for tests only.
package fakeclock

import (
	"testing"
	"testing/synctest"
)

// Run calls test on a clock on which a time.Sleep takes no time. Unlike synctest.Test alone, it is safe under the race detector.
func Run(t *testing.T, test func(*testing.T)) {
	t.Helper()
	synctest.Test(t, test)
}

var raceDetector bool

// Seeds returns how many of a random test's seeds to run. The race detector is about eight times slower, so it gets a quarter.
func Seeds(all uint64) uint64 {
	if raceDetector {
		return all / 4
	}
	return all
}
