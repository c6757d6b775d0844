package setup

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
)

func TestTheOrderInWhichAProxyIsFound(t *testing.T) {
	if _, err := exec.LookPath("apt-config"); err != nil {
		t.Skip("this host has no apt")
	}
	dir := t.TempDir()
	config := `Dir "` + dir + `"; Acquire::http::Proxy "http://apt.test:1"; Acquire::http::Proxy::one.test "DIRECT";`
	if err := os.WriteFile(filepath.Join(dir, "apt.conf"), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("APT_CONFIG", filepath.Join(dir, "apt.conf"))
	for _, name := range []string{"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"} {
		t.Setenv(name, "")
	}
	expect := func(setting, http, https string) {
		t.Helper()
		if p := FindProxy(t.Context(), setting); p.HTTPProxy != http || p.HTTPSProxy != https || !slices.Contains(p.environ(), "http_proxy="+http) {
			t.Errorf("found %+v, not %s", p, http)
		}
	}
	expect("", "http://apt.test:1", "http://apt.test:1")
	t.Setenv("HTTP_PROXY", "http://variable.test:2")
	expect("", "http://variable.test:2", "")
	expect("http://setting.test:3", "http://setting.test:3", "http://setting.test:3")
}

func TestFirecrackerComesThroughTheProxy(t *testing.T) {
	release := standInRelease(t)
	proxy := Proxy{HTTPProxy: release.URL} // it answers any request with the archive
	release.URL = "http://releases.test/firecracker.tgz"
	if err := release.Fetch(t.Context(), proxy, t.TempDir()); err != nil {
		t.Error(err)
	}
}
