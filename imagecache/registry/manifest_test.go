package registry

import (
	"fmt"
	"strings"
	"testing"
)

func member(digit, platform string) string {
	return fmt.Sprintf(`{"digest": "sha256:%s", "size": 1, "platform": %s}`, strings.Repeat(digit, 64), platform)
}

var index = `{"schemaVersion": 2, "manifests": [` + strings.Join([]string{
	member("1", `{"os": "linux", "architecture": "arm64"}`), member("2", "null"),
	member("3", `{"os": "linux", "architecture": "amd64", "variant": "v3"}`), member("4", `{"os": "linux", "architecture": "amd64"}`),
	member("5", `{"os": "unknown", "architecture": "unknown"}`),
}, ",") + "]}"

func TestAnIndexGivesTheImageThatAsksLeastOfTheCPU(t *testing.T) {
	m, _ := parseManifest([]byte(index))
	if digest, err := m.choose(); !strings.HasSuffix(digest, "44") {
		t.Errorf("chose %s, %v", digest, err)
	}
	m.Manifests = m.Manifests[:1]
	if _, err := m.choose(); err == nil || !strings.Contains(err.Error(), "linux/arm64") {
		t.Errorf("got %v", err)
	}
}

func FuzzManifest(f *testing.F) {
	f.Add(index)
	f.Add(`{"schemaVersion": 2, "config": ` + member("a", "null") + `, "layers": [` + member("b", "null") + `]}`)
	f.Add(`{"schemaVersion": 2, "layers": [{"digest": "sha256:../../x", "size": 1}, {"size": 1}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		m, err := parseManifest([]byte(text))
		if err != nil {
			return
		}
		var digests []string // these go into URLs
		if digest, err := m.choose(); err == nil {
			digests = append(digests, digest)
		}
		for _, layer := range m.Layers {
			digests = append(digests, layer.Digest.String())
		}
		for _, digest := range digests {
			if hex, ok := strings.CutPrefix(digest, "sha256:"); !ok || len(hex) != 64 || strings.Trim(hex, "0123456789abcdef") != "" {
				t.Errorf("accepted the digest %q", digest)
			}
		}
	})
}
