// Package guest is the host's side of the agent that runs as PID 1 in every VM: its control protocol and a client.
package guest

import "time"

const (
	// EnvdPort serves E2B's envd protocol. The proxy forwards clients to it.
	EnvdPort = 49983
	// ControlPort serves the handshake. Only the lifecycle calls it; the proxy never forwards to it.
	ControlPort = 49982
	// EnvdVersion is the level of envd's features that the agent offers, by which the SDKs choose their calls.
	EnvdVersion = "0.6.13"
)

// Version 1 of the control protocol. Agents live on inside snapshots, so these calls keep their meaning for good.
const (
	CallWake     = "/v1/wake"
	CallMount    = "/v1/mount"
	CallFreeze   = "/v1/freeze"
	CallThaw     = "/v1/thaw"
	CallClock    = "/v1/clock"
	CallFlush    = "/v1/flush"
	CallActivity = "/v1/activity"
	CallPrepare  = "/v1/prepare"
	// CallReady answers with a Readiness once the init that Mount has started is ready or has failed.
	CallReady = "/v1/ready"
	// CallCopy takes a Copy as ?spec=, and the archive as its body.
	CallCopy = "/v1/copy"
	// CallTunnel takes ?port=. If a service listens there on loopback, the agent answers TunnelOpen and then only relays bytes.
	CallTunnel = "/v1/tunnel"
	TunnelOpen = "HTTP/1.1 101 Switching Protocols\r\n\r\n"
	// CallListen takes a port, on which the agent then listens on loopback.
	CallListen = "/v1/listen"
	// CallAccept is like CallTunnel, but waits for a connection that the guest makes to such a port.
	CallAccept = "/v1/accept"
)

// IDVariable has the sandbox's ID. When a Wake changes it, the agent knows that it is a new sandbox, and drops the activity that it inherited.
const IDVariable = "E2B_SANDBOX_ID"

// DefaultPath is the PATH of an image that sets none.
const DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Kernel parameters that tell the agent about its network. The kernel hands them to init as its environment.
const (
	ParamAddress    = "agentenv_address" // with its prefix length
	ParamGateway    = "agentenv_gateway"
	ParamGatewayMAC = "agentenv_gateway_mac"
	ParamResolvers  = "agentenv_resolvers" // separated by commas
)

// The drives, in the order in which the VMM attaches them.
const (
	ImageDevice   = "/dev/vda"
	DiskDevice    = "/dev/vdb"
	ModulesDevice = "/dev/vdc"
)

// Shell is a static BusyBox at the top of the modules' drive, for images that have no shell. It has the common commands built in.
const Shell = "busybox"

// Wake is the first call after a boot or a restore. The agent drops its other connections,
// whose peers no longer exist, applies these, and only then thaws the user's processes.
type Wake struct {
	UnixNano int64  `json:"unixNano"`
	Entropy  []byte `json:"entropy"`
	// Env is added to the variables that new processes get.
	Env map[string]string `json:"env,omitempty"`
	// StayFrozen is for a guest that is woken only to flush its disk.
	StayFrozen bool `json:"stayFrozen,omitempty"`
	// Spare, if set, replaces the part of the VM that the guest leaves unused.
	Spare *Spare `json:"spare,omitempty"`
	// Volumes are the mounts that the sandbox is entitled to. The agent removes any other, and reconnects these.
	Volumes []VolumeMount `json:"volumes,omitempty"`
}

// MemoryStepMiB is the unit in which a guest's kernel switches memory on and off.
const MemoryStepMiB = 128

// Spare is what a resizable sandbox could still grow by. Its VM has that already, switched off.
type Spare struct {
	CPUs      int `json:"cpus"`
	MemoryMiB int `json:"memoryMiB"`
}

// Mount asks the agent to mount the image and the writable drive, and to start the init.
type Mount struct {
	Root
	// BuildStep says that the VM runs a step of a recipe. It starts no entrypoint, and without systemd its /run is on the disk.
	BuildStep bool `json:"buildStep,omitempty"`
	// ReadyLimit is how long the init may take to become ready.
	ReadyLimit time.Duration `json:"readyLimit,omitempty"`
	// GrowDiskMiB, if set, is the size to which the filesystem of the writable drive grows.
	GrowDiskMiB int `json:"growDiskMiB,omitempty"`
}

// Root has the image's defaults.
type Root struct {
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
	// Init is InitEntrypoint or InitSystemd, or empty if nothing is started.
	Init       string      `json:"init,omitempty"`
	Entrypoint *Entrypoint `json:"entrypoint,omitempty"`
	// DockerDefaults is set by WithDockerDefaults. The image then gets no account that it did not have, except root's.
	DockerDefaults bool `json:"dockerDefaults,omitempty"`
}

// VariablesSocket is an abstract Unix socket in the guest. It answers root and the default user with the sandbox's
// variables as JSON, for servers that were started before the sandbox was.
const VariablesSocket = "@agentenv/v1/variables"

// Prepare makes an account if its name is unknown, and then a folder of its own if Dir is set and missing.
type Prepare struct {
	User string `json:"user"`
	Dir  string `json:"dir,omitempty"`
}

// Prepared is the answer to Prepare.
type Prepared struct {
	Home      string `json:"home"`
	FreeBytes uint64 `json:"freeBytes"`
}

// Copy places the files of a build's context.
type Copy struct {
	// Source is the path or pattern that chose the archive's entries.
	Source string `json:"source"`
	// Target is absolute. With a final slash it is a folder.
	Target string `json:"target"`
	Owner  string `json:"owner"`
	// Mode, if set, replaces the permissions.
	Mode *uint32 `json:"mode,omitempty"`
}

// Freeze names one freeze and its thaw, so that a freeze which arrives after the host gave up is ignored.
type Freeze struct {
	Token string `json:"token"`
	// UnixNano is for a thaw, since the guest's clock may have stood still with its CPUs.
	UnixNano int64 `json:"unixNano,omitempty"`
	// Report is for a freeze, and asks for a Frozen as the answer.
	Report bool `json:"report,omitempty"`
}

// The agent keeps this much of a sandbox's activity: an hour of samples, and the last lines of its log.
const (
	MaxSamples  = 720
	MaxLogLines = 500
)

// ActivityQuery asks for the log, or else for the samples in a range of Unix seconds.
type ActivityQuery struct {
	Log  bool  `json:"log"`
	From int64 `json:"from"`
	To   int64 `json:"to"`
}

// Activity is what a sandbox has been doing, oldest first.
type Activity struct {
	Samples []Sample  `json:"samples,omitempty"`
	Log     []LogLine `json:"log,omitempty"`
}

// Sample is the guest's use of its resources, in bytes.
type Sample struct {
	Unix       int64   `json:"timestampUnix"`
	CPUs       int     `json:"cpuCount"`
	CPUUsedPct float64 `json:"cpuUsedPct"`
	MemUsed    uint64  `json:"memUsed"`
	MemTotal   uint64  `json:"memTotal"`
	MemCache   uint64  `json:"memCache"`
	DiskUsed   uint64  `json:"diskUsed"`
	DiskTotal  uint64  `json:"diskTotal"`
}

// LogLine is one thing that happened.
type LogLine struct {
	Time    time.Time `json:"time"`
	Message string    `json:"message"`
}
