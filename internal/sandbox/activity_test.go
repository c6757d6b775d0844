package sandbox

import (
	"slices"
	"testing"
	"time"

	"agentenv/internal/guest"
)

func TestAGuestWhoseClockLagsLogsNothingBeforeItsStart(t *testing.T) {
	at := func(second int64, message string) guest.LogLine {
		return guest.LogLine{Time: time.Unix(second, 0), Message: message}
	}
	history := []guest.LogLine{at(10, "sandbox created from template x"), at(20, "sandbox paused"), at(30, "sandbox resumed")}
	got := afterStarts([]guest.LogLine{at(9, ""), at(19, ""), at(29, ""), at(31, "")}, history)
	if want := []guest.LogLine{at(10, ""), at(19, ""), at(30, ""), at(31, "")}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
