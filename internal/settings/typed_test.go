package settings

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

func TestWhatPeopleTypeIsRefusedInTheirTerms(t *testing.T) {
	for _, c := range [][2]string{
		{`cache.max_size = "1,5GiB"`, `cache.max_size takes a size such as "20GiB", "1.5TiB" or "500MB", not "1,5GiB"`},
		{`cache.max_size = "0,500TiB"`, "cache.max_size takes a size"},
		{`cache.max_size = "1,5000GiB"`, "cache.max_size takes a size"},
		{`cache.min_free = -5`, "cache.min_free takes a size"},
		{`cache.min_free = 1.5`, "not the decimal number 1.5"},
		{`limits.memory_overcommit = 1,5`, "decimal point"},
		{`listen = "127.0.0.1:80000"`, "listen has the port 80000"},
		{`registries.plain_http = ["a.example:80000"]`, "registries.plain_http has the port 80000"},
		{`registries.mirrors."docker.io" = ["a.example:80000/hub"]`, "registries.mirrors has the port 80000"},
		{`s3 = { url = "https://a.example:80000", bucket = "abc" }`, "s3.url has the port 80000"},
		{`setup.debian_mirror = "http://a.example:80000/debian"`, "setup.debian_mirror has the port 80000"},
		{`vmm = “qemu”`, `("vmm = “qemu”"): U+201C '“' is a typographic quote`},
		{`vmm = "qemu”`, `U+201D '”' is a typographic quote`},
		{"vmm = \"qemu”\r", `U+201D '”' is a typographic quote`},
		{"vmm\u00a0= 'qemu'", "U+00A0 is a no-break"},
		{"vmm =\u00a0'qemu'", "U+00A0 is a no-break"},
		{"\u200bvmm = 'qemu'", "U+200B is an invisible character"},
		{"vmm ＝ 'qemu'", "U+FF1D '＝' cannot stand here"},
		{"vmm = 'qemu'\rlisten = ':1'", "carriage return alone"},
		{"# ours\rlisten = ':1'", "carriage return alone"},
		{"# caf\xe9", "not UTF-8"},
		{`listen = 8000`, "listen takes text in quotes, not 8000"},
		{`insecure_http = "true"`, `insecure_http takes true or false, without quotes, not "true"`},
		{`network.dns = "192.0.2.53"`, "network.dns takes a list in square brackets"},
		{`network.open = ["10.1.2.3"]`, `network.open takes a range such as "10.1.2.0/24" or "10.1.2.3/32", not "10.1.2.3"`},
		{`sandbox.pools = { base = "8" }`, `sandbox.pools for "base" takes a whole number`},
		{`sandbox = { cpu = 1 }`, "there is no setting sandbox.cpu"},
		{`Sandboxes.cpus = 1`, "there is no setting Sandboxes"},
		{`[network.subnet]`, "network.subnet takes a range"},
		{`LOG_LEVEL = "warn"`, "log_level is set twice"},
	} {
		_, err := load(t, "log_level = 'info'\n"+c[0]+"\n")
		if err == nil || !strings.Contains(err.Error(), ": line 2") || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%q gave %v, want line 2 and %q", c[0], err, c[1])
		}
	}
}

func TestWhatPeopleTypeIsReadAsMeant(t *testing.T) {
	s, err := load(t, "VMM = 'Firecracker' # “ours”\ncache = { max_size = '1.5\u00a0GiB', min_free = '1,500 MB' }\nlimits.memory_overcommit = 2")
	if err != nil || s.VMM != "firecracker" || s.Cache.MaxSize != 3<<29 || s.Cache.MinFree != 1500e6 || s.Limits.MemoryOvercommit != 2 {
		t.Errorf("got %+v, %v", s, err)
	}
}

func namesOf(prefix string, table reflect.Type) (names []string) {
	for field := range table.Fields() {
		name := field.Tag.Get("toml")
		if name == "" || name == "-" {
			continue
		}
		if names = append(names, prefix+name); field.Type.Kind() == reflect.Struct {
			names = append(names, namesOf(name+".", field.Type)...)
		}
	}
	return names
}

func TestNoValueOfAnySettingGetsAnErrorInGosTerms(t *testing.T) {
	goWords := regexp.MustCompile(`netip|settings\.|struct|\bu?int(64)?\b|float|\bbool\b|\[\]|map\[|%!|toml: .*toml:|takes ,`)
	for _, name := range namesOf("", reflect.TypeFor[Settings]()) {
		for _, form := range []string{"%s = 7", "%s = 1.5", "%s = true", "%s = 'x'", "%s = [7]", "%s = [['x']]", "%s = { x = 1.5 }", "%s = 2026-01-02", "[[%s]]", "%s.x.y = 1"} {
			content := fmt.Sprintf(form, name)
			_, err := load(t, content)
			if err == nil {
				continue
			}
			_, message, _ := strings.Cut(err.Error(), "config.toml: ")
			needsAnother := strings.Contains(message, "must be set, for the rest")
			if goWords.MatchString(message) || !needsAnother && !strings.Contains(message, "line 1") {
				t.Errorf("%q gave %v", content, err)
			}
		}
	}
}
