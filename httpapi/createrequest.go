package httpapi

import (
	"encoding/json"
	"maps"
	"strconv"
	"strings"
	"time"

	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
	"agentenv/internal/templates"
)

const (
	// InitKey is the key in a create's metadata that chooses the init.
	InitKey = "agentenv.init"
	// cmdKey replaces the image's CMD, and defaultsKey chooses the user and the folder for an image that names none.
	cmdKey, defaultsKey = "agentenv.cmd", "agentenv.defaults"

	v1Timeout = 15 * time.Second
	v2Timeout = 300 * time.Second

	// Linux starts no program with a longer variable, or with much more in all.
	maxVariableBytes = 128<<10 - 2
	maxEnvBytes      = 512 << 10
)

// sizes is a request's wish for CPUs, memory and disk.
type sizes struct {
	CPUCount   *int `json:"cpuCount"`
	MemoryMB   *int `json:"memoryMB"`
	DiskSizeMB *int `json:"diskSizeMB"`
}

type createRequest struct {
	TemplateID string            `json:"templateID"`
	Timeout    *int64            `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	sizes
	AutoPause       bool  `json:"autoPause"`
	AutoPauseMemory *bool `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	retention
	AllowInternetAccess *bool          `json:"allow_internet_access"`
	Network             networkOptions `json:"network"`
	VolumeMounts        []VolumeMount  `json:"volumeMounts"`
	// MCP is the SDK's own business: it starts the gateway once the sandbox runs. It has credentials, and is not stored.
	MCP json.RawMessage `json:"mcp"`
	IAM json.RawMessage `json:"iam"`
}

// size returns what a request asks for. The keys in its metadata are for the SDKs that have no such options.
func (req sizes) size(metadata map[string]string) (size templates.Size, err error) {
	for _, part := range []struct {
		field, key string
		given      *int
		into       *int
	}{
		{"cpuCount", "agentenv.cpus", req.CPUCount, &size.VCPUs},
		{"memoryMB", "agentenv.memory_mib", req.MemoryMB, &size.MemoryMiB},
		{"diskSizeMB", "agentenv.disk_mib", req.DiskSizeMB, &size.DiskMiB},
	} {
		text, inMetadata := metadata[part.key]
		if *part.into, err = strconv.Atoi(text); inMetadata && (err != nil || *part.into <= 0) {
			return size, badRequest("the metadata %s must be a whole number above 0, not %.40q", part.key, text)
		}
		if part.given == nil {
			continue
		}
		if *part.given <= 0 || inMetadata && *part.given != *part.into {
			return size, badRequest("%s must be above 0, and agree with the metadata %s if that is given", part.field, part.key)
		}
		*part.into = *part.given
	}
	return size, nil
}

// want returns what the request asks of its template.
func (req *createRequest) want() (want service.Want, err error) {
	want.Init = req.Metadata[InitKey]
	if err := guest.CheckInit(want.Init); err != nil {
		return want, badRequest("the metadata %s: %v", InitKey, err)
	}
	if text, given := req.Metadata[cmdKey]; given {
		if json.Unmarshal([]byte(text), &want.Cmd) != nil || len(want.Cmd) == 0 || want.Init != guest.InitEntrypoint {
			return want, badRequest("the metadata %s must be a JSON array of one or more strings, and needs %s to be %s", cmdKey, InitKey, guest.InitEntrypoint)
		}
	}
	if text, given := req.Metadata[defaultsKey]; given && text != "docker" {
		return want, badRequest("the metadata %s can only be docker, not %.40q", defaultsKey, text)
	}
	want.DockerDefaults = req.Metadata[defaultsKey] != ""
	want.Size, err = req.size(req.Metadata)
	return want, err
}

func isFalse(option *bool) bool { return option != nil && !*option }

func (req *createRequest) check() error {
	if req.TemplateID == "" {
		return badRequest("templateID is required")
	}
	if err := checkMounts(req.VolumeMounts); err != nil {
		return err
	}
	if isFalse(req.AutoPauseMemory) && (!req.AutoPause || req.AutoResume.Enabled) {
		return badRequest("autoPauseMemory: false needs autoPause, and rules out autoResume, since traffic cannot wake processes that are gone")
	}
	if err := req.Network.refuseAllBut("allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts", "allowOut", "denyOut", "dnsServers", "rules", "egressProxy"); err != nil {
		return err
	}
	if size := textSize(req.Metadata); size > sandbox.MaxMetadataBytes {
		return badRequest("metadata has %d bytes, and the limit is %d", size, sandbox.MaxMetadataBytes)
	}
	if _, err := req.want(); err != nil {
		return err
	}
	return checkEnv(req.EnvVars)
}

func textSize(pairs map[string]string) (size int) {
	for key, value := range pairs {
		size += len(key) + len(value)
	}
	return size
}

func checkEnv(env map[string]string) error {
	for name, value := range env {
		switch {
		case name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00"):
			return badRequest("envVars: %.64q cannot be set: a name must not be empty or contain '=', and neither it nor a value a NUL", name)
		case len(name)+len(value) > maxVariableBytes:
			return badRequest("envVars: %.64q has more than %d bytes", name, maxVariableBytes)
		}
	}
	if size := textSize(env); size > maxEnvBytes {
		return badRequest("envVars has %d bytes, and the limit is %d", size, maxEnvBytes)
	}
	return nil
}

func (req *createRequest) apply(spec *sandbox.Spec) (err error) {
	if spec.Ingress, err = req.Network.ingress(); err != nil {
		return err
	}
	if spec.Egress, err = req.Network.egress(req.AllowInternetAccess); err != nil {
		return err
	}
	if spec.Audiences, err = parseIAM(req.IAM); err != nil {
		return err
	}
	if err := checkTokensDeclared(spec.Egress, spec.Audiences); err != nil {
		return err
	}
	spec.Metadata, spec.AutoPause, spec.AutoPauseDiskOnly = req.Metadata, req.AutoPause, isFalse(req.AutoPauseMemory)
	if spec.Retention, err = req.duration(); err != nil {
		return err
	}
	if spec.Env == nil {
		spec.Env = map[string]string{}
	}
	maps.Copy(spec.Env, req.EnvVars)
	return checkEnv(spec.Env) // again, with those of a snapshot
}
