// Package settings reads config.toml. Every setting has a default, so the file is optional.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
)

// DefaultFile is read if it exists and no other file is named.
const DefaultFile = "/etc/agentenv/config.toml"

// Variables of the environment that override the file's place and its data folder.
const (
	FileVariable    = "AGENTENV_CONFIG"
	DataDirVariable = "AGENTENV_DATA_DIR"
)

// Settings is the content of config.toml. packaging/config.toml explains each.
type Settings struct {
	// File is where these came from, or empty if they are the defaults.
	File string `toml:"-"`
	// Instance tells the sockets and units of a second server from those of the usual one, for which it is empty.
	Instance string `toml:"-"`
	// lines has the line of each setting that the file has.
	lines map[string]int

	Listen       string `toml:"listen"`
	InsecureHTTP bool   `toml:"insecure_http"`
	DataDir      string `toml:"data_dir"`
	RunDir       string `toml:"run_dir"`
	VMM          string `toml:"vmm"`
	Supervisor   string `toml:"supervisor"`
	LogLevel     string `toml:"log_level"`

	TLS struct {
		Domain   string `toml:"domain"`
		CertFile string `toml:"cert_file"`
		KeyFile  string `toml:"key_file"`
	} `toml:"tls"`
	Sandbox struct {
		CPUs                int            `toml:"cpus"`
		MemoryMiB           int            `toml:"memory_mib"`
		DiskMiB             int            `toml:"disk_mib"`
		IdleSlots           int            `toml:"idle_slots"`
		MaxIdleSlots        int            `toml:"max_idle_slots"`
		GuestTimeoutSeconds int            `toml:"guest_timeout_seconds"`
		Reclaim             bool           `toml:"reclaim"`
		SleepAfterSeconds   int            `toml:"sleep_after_seconds"`
		Pools               map[string]int `toml:"pools"`
	} `toml:"sandbox"`
	Limits struct {
		MaxRunning         int     `toml:"max_running"`
		MaxVCPUs           int     `toml:"max_vcpus"`
		MaxConnections     int     `toml:"max_connections"`
		RequestsPerSecond  int     `toml:"requests_per_second"`
		MaxTimeoutSeconds  int     `toml:"max_timeout_seconds"`
		MinFreeMemoryMiB   int     `toml:"min_free_memory_mib"`
		MinFreeDiskMiB     int     `toml:"min_free_disk_mib"`
		MemoryOvercommit   float64 `toml:"memory_overcommit"`
		QueueSeconds       int     `toml:"queue_seconds"`
		PauseUnderPressure bool    `toml:"pause_under_pressure"`
	} `toml:"limits"`
	Network struct {
		Subnet         netip.Prefix   `toml:"subnet"`
		DNS            []netip.Addr   `toml:"dns"`
		Open           []netip.Prefix `toml:"open"`
		MaxMbit        int            `toml:"max_mbit"`
		MaxConnections int            `toml:"max_connections"`
		PassFirewall   bool           `toml:"pass_firewall"`
	} `toml:"network"`
	Secrets struct {
		KeyFile        string `toml:"key_file"`
		UpstreamCAFile string `toml:"upstream_ca_file"`
		Issuer         string `toml:"issuer"`
	} `toml:"secrets"`
	History struct {
		KeepSeconds int  `toml:"keep_seconds"`
		MaxSize     Size `toml:"max_size"`
	} `toml:"history"`
	Volumes struct {
		SizeMiB int `toml:"size_mib"`
	} `toml:"volumes"`
	Cache struct {
		MaxSize Size `toml:"max_size"`
		MinFree Size `toml:"min_free"`
	} `toml:"cache"`
	Builds struct {
		Parallel       int  `toml:"parallel"`
		TimeoutSeconds int  `toml:"timeout_seconds"`
		MaxCacheSize   Size `toml:"max_cache_size"`
		MaxUploadsSize Size `toml:"max_uploads_size"`
		CPUs           int  `toml:"cpus"`
		MemoryMiB      int  `toml:"memory_mib"`
		DiskMiB        int  `toml:"disk_mib"`
	} `toml:"builds"`
	Registries struct {
		PlainHTTP     []string            `toml:"plain_http"`
		Internal      []string            `toml:"internal"`
		CAFile        string              `toml:"ca_file"`
		DockerConfig  string              `toml:"docker_config"`
		OutageSeconds int                 `toml:"outage_seconds"`
		Mirrors       map[string][]string `toml:"mirrors"`
	} `toml:"registries"`
	S3 struct {
		URL           string `toml:"url"`
		Bucket        string `toml:"bucket"`
		Prefix        string `toml:"prefix"`
		Region        string `toml:"region"`
		AccessKey     string `toml:"access_key"`
		SecretKeyFile string `toml:"secret_key_file"`
		Role          bool   `toml:"role"`
		CAFile        string `toml:"ca_file"`
		MaxLocalSize  Size   `toml:"max_local_size"`
		OutageSeconds int    `toml:"outage_seconds"`
	} `toml:"s3"`

	Cluster struct {
		Etcd         []string `toml:"etcd"`
		Prefix       string   `toml:"prefix"`
		Name         string   `toml:"name"`
		Address      string   `toml:"address"`
		CAFile       string   `toml:"ca_file"`
		CertFile     string   `toml:"cert_file"`
		KeyFile      string   `toml:"key_file"`
		LeaseSeconds int      `toml:"lease_seconds"`
	} `toml:"cluster"`

	Firecracker struct {
		Binary      string `toml:"binary"`
		CPUTemplate string `toml:"cpu_template"`
	} `toml:"firecracker"`
	Setup struct {
		DebianMirror         string `toml:"debian_mirror"`
		DebianSecurityMirror string `toml:"debian_security_mirror"`
		Files                string `toml:"files"`
		Proxy                string `toml:"proxy"`
	} `toml:"setup"`
}

func defaults() Settings {
	s := Settings{Listen: DefaultListen, DataDir: DefaultDataDir, VMM: "auto", Supervisor: "auto", LogLevel: "info"}
	s.Sandbox.CPUs = 2
	s.Sandbox.MemoryMiB = 512
	s.Sandbox.DiskMiB = 20 << 10
	s.Sandbox.IdleSlots = 4
	s.Sandbox.MaxIdleSlots = 128
	s.Sandbox.GuestTimeoutSeconds = 20
	s.Sandbox.Reclaim = true
	s.Limits.MemoryOvercommit = 16
	s.Limits.QueueSeconds = 5
	s.Limits.PauseUnderPressure = true
	s.Limits.MaxRunning = 1024
	s.Limits.MaxTimeoutSeconds = 30 * 24 * 3600
	s.Limits.MinFreeMemoryMiB = 256
	s.Limits.MinFreeDiskMiB = 1024
	s.History.KeepSeconds = 7 * 24 * 3600
	s.History.MaxSize = 10 << 30
	s.Volumes.SizeMiB = 10 << 10
	s.Cache.MaxSize = 50 << 30
	s.Cache.MinFree = 2 << 30
	s.Registries.OutageSeconds = 120
	s.Builds.Parallel = 8
	s.Builds.CPUs = 2
	s.Builds.MemoryMiB = 2048
	s.Builds.DiskMiB = 20 << 10
	s.Builds.TimeoutSeconds = 2 * 3600
	s.Builds.MaxCacheSize = 20 << 30
	s.Builds.MaxUploadsSize = 10 << 30
	s.Limits.MaxConnections = 65536
	s.Limits.RequestsPerSecond = 10000
	s.Network.MaxMbit = 1000
	s.Network.MaxConnections = 4096
	s.Network.PassFirewall = true
	s.S3.Region = "us-east-1"
	s.S3.OutageSeconds = 600
	s.Cluster.Prefix = "/agentenv"
	s.Cluster.LeaseSeconds = 20
	s.Network.Subnet = netip.MustParsePrefix("10.213.0.0/16")
	s.Setup.DebianMirror = "http://deb.debian.org/debian"
	s.Setup.DebianSecurityMirror = "http://deb.debian.org/debian-security"
	return s
}

// Load reads the settings from file, or else from the file that the environment names, or else the default one.
func Load(file string) (Settings, error) {
	file = cmp.Or(file, os.Getenv(FileVariable))
	content, err := os.ReadFile(cmp.Or(file, DefaultFile))
	if err == nil {
		file = cmp.Or(file, DefaultFile)
	} else if file != "" || !errors.Is(err, fs.ErrNotExist) {
		return Settings{}, fmt.Errorf("read the settings: %w", err)
	}
	s, err := parse(content)
	if err == nil {
		// With the default file this is the host's main server, wherever its data folder is. Any other gets an instance name.
		usual := cmp.Or(file, DefaultFile) == DefaultFile && os.Getenv(DataDirVariable) == ""
		s.File = file
		s.DataDir = cmp.Or(os.Getenv(DataDirVariable), s.DataDir)
		if !usual {
			s.Instance = instanceOf(s.DataDir)
		}
		err = s.complete()
	}
	if err != nil {
		return s, fmt.Errorf("%s: %w", cmp.Or(file, "settings"), err)
	}
	return s, nil
}

// Has reports whether the file sets a setting, such as "limits.max_running".
func (s *Settings) Has(name string) bool { return s.lines[name] != 0 }
