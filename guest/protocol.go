// Package guest is the host's side of the agent that runs as PID 1 in every VM: its control protocol and a client.
package guest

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
	CallWake   = "/v1/wake"
	CallMount  = "/v1/mount"
	CallFreeze = "/v1/freeze"
	CallThaw   = "/v1/thaw"
	CallClock  = "/v1/clock"
)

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

// Wake is the first call after a boot or a restore. The agent drops its other connections,
// whose peers no longer exist, applies these, and only then thaws the user's processes.
type Wake struct {
	UnixNano int64  `json:"unixNano"`
	Entropy  []byte `json:"entropy"`
	// Env is added to the variables that new processes get.
	Env map[string]string `json:"env,omitempty"`
}

// Root asks the agent to mount the image and the writable drive, and gives the image's defaults.
type Root struct {
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
}

// Freeze names one freeze and its thaw, so that a freeze which arrives after the host gave up is ignored.
type Freeze struct {
	Token string `json:"token"`
}
