package snapshots

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"agentenv/internal/durable"
	"agentenv/internal/ids"
)

const manifestVersion = 1

// Platform says what a snapshot was taken of, and so what can run it.
type Platform struct {
	VMM         string `json:"vmm"`
	VMMVersion  string `json:"vmmVersion"`
	CPU         string `json:"cpu"`
	CPUFeatures uint64 `json:"cpuFeatures,omitempty"`
	CPUTemplate string `json:"cpuTemplate,omitempty"`
	VCPUs       int    `json:"vcpus"`
	MemoryMiB   int    `json:"memoryMiB"`
	// DiskMiB is how much of the writable drive takes writes. Every drive shows DriveSize.
	DiskMiB int    `json:"diskMiB"`
	Kernel  string `json:"kernel"`
	// Image and Modules are the images behind the read-only drives. A blank has no Image.
	Image   string `json:"image,omitempty"`
	Modules string `json:"modules"`
	// DiskOnly marks a snapshot without memory or VMM state, whose disk any VMM can start from.
	DiskOnly bool `json:"diskOnly,omitempty"`
}

// manifest is a snapshot as stored.
type manifest struct {
	Platform   Platform   `json:"machine"`
	Memory     []string   `json:"memory"` // layer IDs, lowest first
	Disk       []string   `json:"disk"`
	State      []byte     `json:"state"` // the VMM's devices and CPUs
	WorkingSet workingSet `json:"hot"`
	// Base, in a pause, is the top layer of the memory that the sandbox first started from. A merge may have replaced it since.
	Base string `json:"base,omitempty"`
}

// manifestFile wraps a manifest with what is needed to trust it.
type manifestFile struct {
	Version  int             `json:"version"`
	SHA256   string          `json:"sha256"`
	Manifest json.RawMessage `json:"manifest"`
}

func hexSum(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

func encodeManifest(m manifest) ([]byte, error) {
	body, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	return json.Marshal(manifestFile{Version: manifestVersion, SHA256: hexSum(body), Manifest: body})
}

func writeManifest(path string, m manifest) error {
	data, err := encodeManifest(m)
	if err != nil {
		return err
	}
	return manifestFiles.WriteFile(path, data, 0o600)
}

func readManifest(path string) (manifest, error) {
	what := "snapshot " + filepath.Base(path)
	data, err := os.ReadFile(path)
	if err != nil {
		return manifest{}, fmt.Errorf("read %s: %w", what, err)
	}
	return decodeManifest(what, data)
}

func decodeManifest(what string, data []byte) (m manifest, err error) {
	var file manifestFile
	if err := json.Unmarshal(data, &file); err != nil {
		return m, fmt.Errorf("%s is damaged: %w", what, err)
	}
	if err := durable.CheckVersion(what, file.Version, manifestVersion); err != nil {
		return m, err
	}
	if hexSum(file.Manifest) != file.SHA256 {
		return m, fmt.Errorf("%s is damaged: its manifest does not match its checksum", what)
	}
	if err := json.Unmarshal(file.Manifest, &m); err != nil {
		return m, fmt.Errorf("%s is damaged: %w", what, err)
	}
	if slices.ContainsFunc(slices.Concat(m.Memory, m.Disk), func(id string) bool { return !ids.Valid(id) }) {
		return m, fmt.Errorf("%s is damaged: it has a malformed layer ID", what)
	}
	return m, nil
}
