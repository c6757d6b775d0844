package httpapi

import (
	"time"

	"agentenv/internal/sandbox"
)

// clientID once named an E2B node. The SDKs require it and do not read it.
const clientID = "agentenv"

// summary is the part that all of E2B's sandbox shapes have.
type summary struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Alias       string `json:"alias,omitempty"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
}

func summarize(s sandbox.Sandbox) summary {
	return summary{s.ID, s.TemplateID, clientID, s.EnvdVersion, s.Alias, s.VCPUs, s.MemoryMiB}
}

// maximums are the sizes that a resizable template or sandbox can grow to.
type maximums struct {
	MaxCPUCount int `json:"maxCpuCount,omitempty"`
	MaxMemoryMB int `json:"maxMemoryMB,omitempty"`
}

// Connection is the answer to create and connect.
type Connection struct {
	summary
	EnvdAccessToken    string `json:"envdAccessToken"`
	TrafficAccessToken string `json:"trafficAccessToken,omitempty"`
}

func connection(s sandbox.Sandbox) Connection {
	return Connection{summarize(s), s.AccessToken, s.TrafficToken}
}

// Listed is a sandbox in a list.
type Listed struct {
	summary
	State        sandbox.State     `json:"state"`
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	DiskSizeMB   int               `json:"diskSizeMB"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	VolumeMounts []VolumeMount     `json:"volumeMounts,omitempty"`
	// The Python client needs these two keys even when they are null.
	PausedRetentionSeconds  *int64     `json:"pausedRetentionSeconds"`
	ExpiresAt               *time.Time `json:"expiresAt"`
	EnvdUnresponsiveAtPause bool       `json:"envdUnresponsiveAtPause,omitempty"`
	// These are our extensions. Reason says why a lost sandbox was lost.
	Team     string `json:"team"`
	ParentID string `json:"parentID,omitempty"`
	Reason   string `json:"reason,omitempty"`
	// DiskKept says that a lost sandbox can start from its disk.
	DiskKept bool `json:"diskKept,omitempty"`
	// SavedAt is the time of the pause or snapshot that a rollback goes back to.
	SavedAt time.Time `json:"savedAt,omitzero"`
	// Uploaded says whether that is whole in the bucket, if there is one.
	Uploaded *bool  `json:"uploaded,omitempty"`
	Node     string `json:"node,omitempty"`
}

func (h sandboxRoutes) listed(s sandbox.Sandbox) Listed {
	l := Listed{
		summary: summarize(s), State: s.State, StartedAt: s.StartedAt, EndAt: s.EndAt,
		DiskSizeMB: s.DiskMiB, Metadata: s.Metadata, Team: s.Team, ParentID: s.ParentID, Reason: s.Reason, SavedAt: savedAt(s), DiskKept: s.Saved.Salvaged, Node: s.Node,
		VolumeMounts:            renderAll(s.Mounts, func(m sandbox.Mount) VolumeMount { return VolumeMount{m.Name, m.Path} }),
		EnvdUnresponsiveAtPause: s.State == sandbox.Paused && s.Saved.Unresponsive,
	}
	if s.Snapshot != "" {
		l.Uploaded = h.Directory.Uploaded(s)
	}
	if s.Retention != 0 {
		l.PausedRetentionSeconds = new(int64(s.Retention.Seconds()))
	}
	if at := s.ExpiresAt(); !at.IsZero() {
		l.ExpiresAt = &at
	}
	return l
}

// Detail is the answer to get.
type Detail struct {
	Listed
	maximums
	EnvdAccessToken     string        `json:"envdAccessToken,omitempty"`
	AllowInternetAccess bool          `json:"allowInternetAccess"`
	Lifecycle           lifecycle     `json:"lifecycle"`
	Network             networkFields `json:"network"`
	PauseMode           string        `json:"pauseMode,omitempty"`
}

type lifecycle struct {
	OnTimeout  string `json:"onTimeout"`
	AutoResume bool   `json:"autoResume"`
}

func (h sandboxRoutes) detail(s sandbox.Sandbox) Detail {
	d := Detail{
		Listed: h.listed(s), maximums: maximums{s.MaxVCPUs, s.MaxMemoryMiB}, EnvdAccessToken: s.AccessToken, AllowInternetAccess: !s.Egress.Offline, Network: describeNetwork(s),
		Lifecycle: lifecycle{OnTimeout: "kill", AutoResume: s.AutoResume != 0},
	}
	if s.State == sandbox.Paused {
		d.PauseMode = "full"
	}
	if s.Pause.DiskOnly && s.State == sandbox.Paused {
		d.PauseMode = "filesystem"
	}
	if s.AutoPause {
		d.Lifecycle.OnTimeout = "pause"
	}
	return d
}

// Forked is the outcome for one child of a fork. Exactly one field is set.
type Forked struct {
	Sandbox *Connection `json:"sandbox,omitempty"`
	Error   *Error      `json:"error,omitempty"`
}

func savedAt(s sandbox.Sandbox) time.Time {
	if s.Saved.Salvaged {
		return s.Fallback.At
	}
	return s.Saved.At
}
