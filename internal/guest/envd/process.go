package envd

import "strings"

// The procedures of the process service.
const (
	ProcessList        = "/process.Process/List"
	ProcessConnect     = "/process.Process/Connect"
	ProcessStart       = "/process.Process/Start"
	ProcessUpdate      = "/process.Process/Update"
	ProcessStreamInput = "/process.Process/StreamInput"
	ProcessSendInput   = "/process.Process/SendInput"
	ProcessSendSignal  = "/process.Process/SendSignal"
	ProcessCloseStdin  = "/process.Process/CloseStdin"
)

// Command is a program to run.
type Command struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

// Shown returns the program and its arguments for a log. The SDKs start the MCP gateway with its servers' credentials there, so those are left out.
func (c Command) Shown() []string {
	const gateway = "mcp-gateway --config '"
	shown := append([]string{c.Cmd}, c.Args...)
	for i, arg := range shown {
		// It is one quoted word, in which a quote is written '"'"' or '\''. Anything after it would be another command, which must show.
		config, isGateway := strings.CutPrefix(arg, gateway)
		if unquoted := strings.NewReplacer(`'"'"'`, "", `'\''`, "").Replace(config); isGateway && strings.Index(unquoted, "'") == len(unquoted)-1 {
			shown[i] = gateway + "[hidden]'"
		}
	}
	return shown
}

// Terminal asks for a PTY of a size.
type Terminal struct {
	Size struct {
		Cols uint16 `json:"cols"`
		Rows uint16 `json:"rows"`
	} `json:"size"`
}

// StartRequest starts a process and listens to it.
type StartRequest struct {
	Process Command   `json:"process"`
	PTY     *Terminal `json:"pty,omitempty"`
	Tag     string    `json:"tag,omitempty"`
	Stdin   *bool     `json:"stdin,omitempty"` // nil means true
	// Alone is our extension: whatever the process has started is killed when it exits.
	Alone bool `json:"alone,omitempty"`
}

// Selector names a process by PID or by tag.
type Selector struct {
	PID int    `json:"pid,omitempty"`
	Tag string `json:"tag,omitempty"`
}

// Input is data for a process's standard input or for its terminal.
type Input struct {
	Stdin []byte `json:"stdin,omitempty"`
	PTY   []byte `json:"pty,omitempty"`
}

// Signal is a Linux signal number. The protocol has names for two.
type Signal int

// UnmarshalJSON accepts a name or a number.
func (s *Signal) UnmarshalJSON(data []byte) error {
	number, err := decodeEnum(data, []string{0: "SIGNAL_UNSPECIFIED", 9: "SIGNAL_SIGKILL", 15: "SIGNAL_SIGTERM"})
	*s = Signal(number)
	return err
}

// ProcessRequest is the request of each call on an existing process. Every call reads only its own fields.
type ProcessRequest struct {
	Process Selector  `json:"process"`
	Input   Input     `json:"input,omitzero"`
	PTY     *Terminal `json:"pty,omitempty"`
	Signal  Signal    `json:"signal,omitempty"`
}

// StreamInputRequest is one message of StreamInput: Start names the process, and each Data has input.
type StreamInputRequest struct {
	Start *ProcessRequest `json:"start,omitempty"`
	Data  *ProcessRequest `json:"data,omitempty"`
}

// ProcessInfo describes a running process.
type ProcessInfo struct {
	Config Command `json:"config"`
	PID    int     `json:"pid"`
	Tag    string  `json:"tag,omitempty"`
}

// ListResponse lists the running processes that the agent started.
type ListResponse struct {
	Processes []ProcessInfo `json:"processes"`
}

// Output is data from one of a process's streams.
type Output struct {
	Stdout []byte `json:"stdout,omitempty"`
	Stderr []byte `json:"stderr,omitempty"`
	PTY    []byte `json:"pty,omitempty"`
}

// End is how a process ended. ExitCode is -1 after a signal.
type End struct {
	ExitCode int    `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitempty"`
}

// Event has exactly one field set.
type Event struct {
	Start     *Selector `json:"start,omitempty"`
	Data      *Output   `json:"data,omitempty"`
	End       *End      `json:"end,omitempty"`
	Keepalive *Empty    `json:"keepalive,omitempty"`
}

// EventResponse is one message of Start or Connect.
type EventResponse struct {
	Event Event `json:"event"`
}
