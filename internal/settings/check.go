package settings

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// maxRunDir leaves room for a slot's socket within the 108 bytes of a Unix socket's path.
const maxRunDir = 64

// complete checks the settings and fills in those that follow from others.
func (s *Settings) complete() error {
	if s.RunDir == "" {
		s.RunDir = DefaultRunDir + s.Instance
	}
	s.VMM = strings.ToLower(s.VMM)
	s.Supervisor = strings.ToLower(s.Supervisor)
	s.LogLevel = strings.ToLower(s.LogLevel)
	subnet, dns := s.Network.Subnet, s.Network.DNS
	return errors.Join(s.checkS3AndCluster(), s.addLines(
		require(validListen.MatchString(s.Listen), "listen must be an address and a port, such as 127.0.0.1:8000, not %q", s.Listen),
		ports("listen", s.Listen), ports("s3.url", s.S3.URL), ports("cluster.address", s.Cluster.Address), ports("cluster.etcd", s.Cluster.Etcd...),
		absolute("data_dir", s.DataDir, true), absolute("run_dir", s.RunDir, true),
		absolute("firecracker.binary", s.Firecracker.Binary, false), absolute("setup.files", s.Setup.Files, false),
		absolute("firecracker.cpu_template", s.Firecracker.CPUTemplate, false), proxy("setup.proxy", s.Setup.Proxy),
		require(len(s.RunDir) <= maxRunDir, "run_dir must be at most %d bytes long, because it holds sockets", maxRunDir),
		oneOf("vmm", s.VMM, "auto", "firecracker", "qemu"),
		oneOf("supervisor", s.Supervisor, "auto", "systemd", "plain"),
		oneOf("log_level", s.LogLevel, "debug", "info", "warn", "error"),
		between("sandbox.cpus", s.Sandbox.CPUs, 1, 32),
		between("sandbox.memory_mib", s.Sandbox.MemoryMiB, 256, 256<<10),
		between("sandbox.disk_mib", s.Sandbox.DiskMiB, 256, 1<<20),
		between("sandbox.idle_slots", s.Sandbox.IdleSlots, 0, 512),
		between("sandbox.max_idle_slots", s.Sandbox.MaxIdleSlots, 0, 512),
		require(!slices.ContainsFunc(slices.Collect(maps.Values(s.Sandbox.Pools)), func(n int) bool { return n < 0 || n > 256 }), "sandbox.pools takes from 0 to 256 VMs of each template"),
		require(s.Limits.MemoryOvercommit >= 0.1 && s.Limits.MemoryOvercommit <= 1000, "limits.memory_overcommit must be from 0.1 to 1000"),
		between("limits.queue_seconds", s.Limits.QueueSeconds, 0, 50),
		between("sandbox.guest_timeout_seconds", s.Sandbox.GuestTimeoutSeconds, 1, 600),
		between("sandbox.sleep_after_seconds", s.Sandbox.SleepAfterSeconds, 0, 30*24*3600),
		between("limits.max_running", s.Limits.MaxRunning, 1, 3072),
		between("limits.max_timeout_seconds", s.Limits.MaxTimeoutSeconds, 1, 10*365*24*3600),
		between("limits.min_free_memory_mib", s.Limits.MinFreeMemoryMiB, 0, 1<<30),
		between("limits.min_free_disk_mib", s.Limits.MinFreeDiskMiB, 0, 1<<30),
		require(subnet.Addr().Is4() && subnet.Bits() <= 24, "network.subnet must be an IPv4 range of /24 or larger"),
		require(len(dns) <= 2 && !slices.ContainsFunc(dns, func(a netip.Addr) bool { return !a.Is4() || a.IsLoopback() }),
			"network.dns takes up to two IPv4 addresses, and none on loopback"),
		require(len(s.Network.Open) <= 64 && !slices.ContainsFunc(s.Network.Open, func(p netip.Prefix) bool { return !p.Addr().Is4() }),
			"network.open takes up to 64 IPv4 ranges, such as 10.1.2.0/24 or 10.1.2.3/32"),
		between("network.max_mbit", s.Network.MaxMbit, 0, 100000), between("network.max_connections", s.Network.MaxConnections, 0, 1<<16),
		between("limits.max_vcpus", s.Limits.MaxVCPUs, 0, 1<<20), between("limits.max_connections", s.Limits.MaxConnections, 16, 1<<20),
		between("limits.requests_per_second", s.Limits.RequestsPerSecond, 0, 1<<30),
		require(s.TLS.Domain == "" || validDomain.MatchString(s.TLS.Domain), "tls.domain must be a name in lower case with a dot and no port, such as sandboxes.example, not %q", s.TLS.Domain),
		absolute("tls.cert_file", s.TLS.CertFile, false), absolute("tls.key_file", s.TLS.KeyFile, false),
		require(s.TLS.CertFile == "" || s.TLS.KeyFile != "" && s.TLS.Domain != "", "tls.cert_file needs tls.key_file and tls.domain"),
		require(s.TLS.KeyFile == "" || s.TLS.CertFile != "", "tls.key_file needs tls.cert_file"),
		hosts("registries.internal", validHost, slices.DeleteFunc(slices.Clone(s.Registries.Internal), isRange)...),
		absolute("secrets.key_file", s.Secrets.KeyFile, false), absolute("secrets.upstream_ca_file", s.Secrets.UpstreamCAFile, false),
		issuer("secrets.issuer", s.Secrets.Issuer), between("volumes.size_mib", s.Volumes.SizeMiB, 1, 16<<20),
		between("history.keep_seconds", s.History.KeepSeconds, 0, 10*365*24*3600), require(s.History.MaxSize >= 1<<20, "history.max_size must be at least 1MiB"),
		require(s.Cache.MaxSize >= 16<<20, "cache.max_size must be at least 16MiB"),
		between("builds.parallel", s.Builds.Parallel, 1, 256),
		between("builds.timeout_seconds", s.Builds.TimeoutSeconds, 1, 7*24*3600),
		absolute("registries.ca_file", s.Registries.CAFile, false), absolute("registries.docker_config", s.Registries.DockerConfig, false),
		between("registries.outage_seconds", s.Registries.OutageSeconds, 1, 300),
		hosts("registries.plain_http", validHost, s.Registries.PlainHTTP...), s.checkMirrors(),
		mirror("setup.debian_mirror", s.Setup.DebianMirror), mirror("setup.debian_security_mirror", s.Setup.DebianSecurityMirror),
	))
}

var validListen = regexp.MustCompile(`^([\w.-]*|\[[\w:.]+\]):\d{1,5}$`)

var validDomain = regexp.MustCompile(`^([a-z0-9-]{1,63}\.){1,8}[a-z][a-z0-9-]{0,62}$`)

func isRange(text string) bool {
	_, err := netip.ParsePrefix(text)
	return err == nil
}

const hostPattern = `^([a-zA-Z0-9][\w.-]*|\[[\w:.]+\])(:\d{1,5})?`

var (
	validHost   = regexp.MustCompile(hostPattern + `$`)
	validMirror = regexp.MustCompile(hostPattern + `(/[a-z0-9._-]+)*$`)
)

func hosts(name string, valid *regexp.Regexp, values ...string) error {
	for _, value := range values {
		if !valid.MatchString(value) {
			return fmt.Errorf(`%s takes hosts such as "registry.example:5000", without a scheme, not %q`, name, value)
		}
	}
	return ports(name, values...)
}

func (s *Settings) checkMirrors() error {
	for registry, places := range s.Registries.Mirrors {
		if err := cmp.Or(hosts("registries.mirrors", validHost, registry), hosts("registries.mirrors", validMirror, places...)); err != nil {
			return err
		}
	}
	return nil
}

// addLines prefixes each error with the line of its setting, whose name is the error's first word, and joins them.
func (s *Settings) addLines(errs ...error) error {
	for i, err := range errs {
		if err == nil {
			continue
		}
		name, _, _ := strings.Cut(err.Error(), " ")
		if unknown, ok := errors.AsType[unknownError](err); ok {
			name = strings.ToLower(string(unknown))
		}
		table, _, _ := strings.Cut(name, ".")
		if line := cmp.Or(s.lines[name], s.firstLineBelow(name), s.lines[table]); line != 0 {
			errs[i] = fmt.Errorf("line %d: %w", line, err)
		}
	}
	return errors.Join(errs...)
}

// firstLineBelow finds a table that has no header, by its first key.
func (s *Settings) firstLineBelow(table string) (first int) {
	for name, line := range s.lines {
		if strings.HasPrefix(name, table+".") && (first == 0 || line < first) {
			first = line
		}
	}
	return first
}

var portPart = regexp.MustCompile(`:(\d+)(/|$)`)

// ports checks the port numbers in addresses and URLs.
func ports(name string, values ...string) error {
	for _, value := range values {
		if match := portPart.FindStringSubmatch(value); match != nil {
			if _, err := strconv.ParseUint(match[1], 10, 16); err != nil {
				return fmt.Errorf("%s has the port %s, and the highest is 65535", name, match[1])
			}
		}
	}
	return nil
}

func require(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func absolute(name, path string, needed bool) error {
	// Paths go into unit files, whose settings each unquote in their own way.
	if strings.ContainsFunc(path, func(r rune) bool { return unicode.IsControl(r) || r == '"' || r == '\\' }) {
		return fmt.Errorf("%s must have no control character, double quote or backslash, unlike %q", name, path)
	}
	return require(filepath.IsAbs(path) || path == "" && !needed, "%s must be an absolute path, not %q", name, path)
}

func oneOf(name, value string, choices ...string) error {
	return require(slices.Contains(choices, value), "%s must be one of %s, not %q", name, strings.Join(choices, ", "), value)
}

func between(name string, value, low, high int) error {
	return require(low <= value && value <= high, "%s must be from %d to %d, not %d", name, low, high, value)
}

// proxy checks a proxy's URL. Its error leaves out the value, which may have a password.
func proxy(name, value string) error {
	if value == "" {
		return nil
	}
	u, err := url.Parse(value)
	if err != nil || !isServer(u.Scheme+"://"+u.Host+u.Path, "http", "https") {
		return fmt.Errorf("%s must be a URL such as http://proxy.internal:3128, with any login percent-encoded", name)
	}
	return ports(name, u.Host)
}

// mirror checks the URL of a Debian mirror, which must be a single word in a line of apt's sources.
func mirror(name, value string) error {
	u, err := url.Parse(value)
	return cmp.Or(ports(name, value), require(err == nil && slices.Contains([]string{"http", "https", "file"}, u.Scheme) && !strings.ContainsAny(value, " \t#[]\""),
		"%s must be an http, https or file URL, not %q", name, value))
}

// issuer checks the URL that names the server in identity tokens.
func issuer(name, value string) error {
	u, err := url.Parse(value)
	valid := err == nil && isServer(u.Scheme+"://"+u.Host, "http", "https") && u.User == nil && !strings.ContainsAny(value, "?# ")
	return require(value == "" || valid, "%s must be a URL such as https://api.sandboxes.example, not %q", name, value)
}
