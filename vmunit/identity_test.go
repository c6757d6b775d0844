package vmunit_test

import (
	"fmt"
	"strings"
	"testing"

	"agentenv/vmunit"
)

func TestWhichHostContinuesAGuest(t *testing.T) {
	host := func(cpu, template string, flags ...string) vmunit.Identity {
		return vmunit.Identity{VMM: "firecracker", Version: "1.16.1", CPU: cpu, Template: template, Features: vmunit.FeaturesOf(flags)}
	}
	const old, newer, other = "GenuineIntel family 6 model 85", "GenuineIntel family 6 model 106", "AuthenticAMD family 25 model 1"
	for name, c := range map[string]struct {
		booted, on vmunit.Identity
		refusal    string
		keeps      bool
	}{
		"the same":              {host(old, "", "avx"), host(old, "", "avx", "vmx"), "", true},
		"more features":         {host(old, "", "avx"), host(old, "", "avx", "rtm"), "", true},
		"fewer features":        {host(old, "", "avx", "rtm", "avx512f"), host(old, "", "avx"), "rtm, avx512f, which", false},
		"without a record":      {vmunit.ParseIdentity("firecracker/1.16.1/" + old), host(old, "", "avx"), "", true},
		"on an older node":      {host(old, "", "avx"), vmunit.ParseIdentity("firecracker/1.16.1/" + old), "", true},
		"another model":         {host(old, "", "avx"), host(newer, "", "avx"), "model 106", false},
		"one template":          {host(newer, "t", "avx", "gfni"), host(old, "t", "avx"), "", true},
		"two templates":         {host(newer, "t", "avx"), host(old, "u", "avx"), "model 85", false},
		"two vendors":           {host(old, "t", "avx"), host(other, "t", "avx"), "AMD", false},
		"a template came after": {host(old, "", "avx"), host(old, "t", "avx"), "", false},
	} {
		err := c.on.CheckCPU(c.booted)
		if (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) || c.on.Runs(c.booted) != (err == nil) {
			t.Errorf("%s: %v", name, err)
		}
		if got := c.on.AcceptsTemplate(c.booted.String()); got != c.keeps {
			t.Errorf("%s: keeps its templates: %t", name, got)
		}
		if got := vmunit.ParseIdentity(c.booted.String()); got != c.booted {
			t.Errorf("%s came back as %s", c.booted, got)
		}
	}
}
