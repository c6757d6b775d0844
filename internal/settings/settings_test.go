package settings

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
)

func load(t *testing.T, content string) (Settings, error) {
	t.Setenv(DataDirVariable, "")
	file := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	s, err := Load(file)
	s.File, s.lines = "", nil
	return s, err
}

func TestThePackagedFileShowsEveryDefault(t *testing.T) {
	conffile, err := os.ReadFile("../../packaging/config.toml")
	if err != nil {
		t.Fatal(err)
	}
	example := regexp.MustCompile(`(?m)^#(\w)`).ReplaceAllString(string(conffile), "$1")
	var all map[string]any
	encoded, err := toml.Marshal(defaults())
	if err = errors.Join(err, toml.Unmarshal(encoded, &all)); err != nil {
		t.Fatal(err)
	}
	for name, value := range all {
		names := []string{name}
		if table, ok := value.(map[string]any); ok {
			names = slices.Collect(maps.Keys(table))
		}
		for _, name := range names {
			if !strings.Contains(string(conffile), name+" = ") {
				t.Errorf("the packaged file lacks %s", name)
			}
		}
	}
	want, _ := load(t, "")
	for name, content := range map[string]string{"as installed": string(conffile), "uncommented": example, "saved on Windows": "\ufeff" + strings.ReplaceAll(example, "\n", "\r\n")} {
		if got, err := load(t, content); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v\nwant %+v", name, got, err, want)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for content, want := range map[string]string{
		"\n[sandbox]\nmemory = 5":                                  "line 3: there is no setting sandbox.memory",
		"vmm = \"qemu\"\nsandbox.cpus = \"two\"":                   `line 2: sandbox.cpus takes a whole number without quotes, not "two"`,
		"cache.max_size = \"lots\"":                                "line 1: cache.max_size takes a size",
		"cache.max_size = 20":                                      "line 1: cache.max_size must be at least",
		"registries.plain_http = [\"http://a\"]":                   "without a scheme",
		"listen = 8000":                                            "line 1",
		"vmm = qemu":                                               "line 1",
		"\r\nvmm = \"xen\"":                                        "line 2: vmm must be one of",
		"[limits]\n\nmax_running = 0":                              "line 3: limits.max_running",
		"\nsandbox = { cpus = 0 }":                                 "line 2: sandbox.cpus",
		"listen = \"a\\nb:1\"":                                     "line 1: listen must be",
		"data_dir = '/a\"b'":                                       "double quote",
		"data_dir = \"here\"":                                      "data_dir must be an absolute path",
		"limits.max_running = 0":                                   "limits.max_running must be from 1",
		"network.subnet = \"10.0.0.0/30\"":                         "/24 or larger",
		"network.subnet = \"ten\"":                                 "line 1",
		"network.dns = [\"127.0.0.53\"]":                           "none on loopback",
		"setup.debian_mirror = \"http://a b\"":                     "must be an http",
		"s3.bucket = 'forgotten'":                                  "s3.url must be set",
		"cluster.name = 'a'":                                       "cluster.etcd must be set",
		"s3.url = 'https://key:secret@s3.example'":                 "line 1: s3.url must be a scheme and a host",
		"s3.url = 'https://s3.example/bucket'":                     "without the bucket",
		"cluster.etcd = ['https://etcd:2379']":                     "needs an [s3] section",
		"cluster.etcd = ['http://etcd:2379']":                      "TLS is needed",
		"cluster = { etcd = ['https://e'], address = 'portless' }": "cluster.address must be",
		"\xff\xfev\x00":                                            "UTF-16",
	} {
		if _, err := load(t, content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", content, err, want)
		}
	}
	if _, err := Load("/nowhere.toml"); err == nil {
		t.Error("a file that was asked for and is missing was passed over")
	}
}

func TestAnotherDataFolderGetsItsOwnSocketsAndUnits(t *testing.T) {
	usual, _ := load(t, "")
	other, _ := load(t, `data_dir = "/srv/agentenv"`)
	if usual.ServiceName("store") != "agentenv-store" || other.ServiceName("store") == "agentenv-store" || other.RunDir == usual.RunDir {
		t.Errorf("%s in %s, and %s in %s", usual.ServiceName("store"), usual.RunDir, other.ServiceName("store"), other.RunDir)
	}
}
