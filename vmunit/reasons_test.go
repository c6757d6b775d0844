package vmunit

import (
	"strings"
	"testing"
)

func TestTheEndOfTheConsoleSaysWhyAVMHasEnded(t *testing.T) {
	chatter := strings.Repeat("a later line\n", 20)
	for console, want := range map[string]string{
		"":                                   "its VMM exited or was killed",
		"[ 1.0] reboot: Restarting system\n": "its guest was rebooted",
		"[ 1.0] reboot: Power down\n[vmm] exiting\n":                           "its guest was powered off",
		"reboot: Power off not available: System halted instead\n":             "its guest was powered off",
		"reboot: Power down\nreboot: System halted\n":                          "its guest was halted",
		"reboot: System halted\n" + chatter:                                    "its VMM exited after printing",
		"[ 1.0] Kernel panic - not syncing: sysrq triggered crash\n" + chatter: "its guest's kernel panicked",
	} {
		if got := exitReason(console).Error(); !strings.Contains(got, want) {
			t.Errorf("%.60q gave %q, want %q", console, got, want)
		}
	}
}
