package firecracker

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/vmunit"
)

func readTemplate(t *testing.T, text string) (CPUTemplate, error) {
	path := filepath.Join(t.TempDir(), "cpu.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return ReadCPUTemplate(path)
}

func TestACPUTemplateIsKnownByItsMeaningAndSentBeforeTheBoot(t *testing.T) {
	const sent = `{"msr_modifiers":[{"addr":"0x10a","bitmap":"0b0"}]}`
	plain, _ := readTemplate(t, sent)
	typed, err := readTemplate(t, "\ufeff{\r\n \"cpuid_modifiers\": [],\r\n \"msr_modifiers\": [{\"bitmap\": \"0b0\", \"addr\": \"0x10a\"}]}\r\n")
	other, _ := readTemplate(t, strings.Replace(sent, "0b0", "0b1", 1))
	if err != nil || typed.hash() != plain.hash() || other.hash() == plain.hash() {
		t.Fatalf("the hashes are %q, %q and %q: %v", plain.hash(), typed.hash(), other.hash(), err)
	}
	m, got := record(t, "")
	m.(*vmm).template = typed
	if err := m.Boot(t.Context(), vmunit.Size{VCPUs: 1, MemoryMiB: 256}, vmunit.Kernel{}); err != nil || (*got)[1] != "PUT /cpu-config "+sent {
		t.Errorf("%v after %q", err, *got)
	}
}

func TestWhatIsNoCPUTemplateIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		`"T2"`: "one object", `{}`: "one object", `{"msr_modifiers": {}}`: "one object", `{"cpuid": []}`: `"cpuid"`,
		`{"kvm_capabilities": ["!56"]} {}`: "one object", `{"msr_modifiers": [1,]}`: "invalid character",
	} {
		if _, err := readTemplate(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", text, err)
		}
	}
}
