package firecracker

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
)

// CPUTemplate is a custom CPU template in Firecracker's format, which shows guests the same CPU on different hosts.
// The zero value is none.
type CPUTemplate struct {
	Capabilities []any `json:"kvm_capabilities,omitempty"`
	CPUID        []any `json:"cpuid_modifiers,omitempty"`
	MSRs         []any `json:"msr_modifiers,omitempty"`
}

// ReadCPUTemplate checks only the outline. Firecracker checks the rest when it boots a guest.
func ReadCPUTemplate(path string) (t CPUTemplate, err error) {
	if path == "" {
		return t, nil
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return t, err
	}
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(content, []byte("\ufeff"))))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&t)
	if _, mistyped := errors.AsType[*json.UnmarshalTypeError](err); mistyped || err == nil && (t.none() || decoder.More()) {
		err = errors.New("it must be one object with the lists cpuid_modifiers, msr_modifiers or kvm_capabilities")
	}
	if err != nil {
		return t, fmt.Errorf("%s is not a CPU template: %w", path, err)
	}
	return t, nil
}

func (t CPUTemplate) none() bool { return len(t.Capabilities)+len(t.CPUID)+len(t.MSRs) == 0 }

// hash does not depend on the file's layout or the order of its keys.
func (t CPUTemplate) hash() string {
	if t.none() {
		return ""
	}
	canonical, _ := json.Marshal(t)
	return fmt.Sprintf("%.6x", sha256.Sum256(canonical))
}
