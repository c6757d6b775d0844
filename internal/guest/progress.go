package guest

import (
	"context"
	"time"

	"agentenv/internal/guest/envd"
)

// CommandHeader has the ID under which the host records a command. The proxy adds it to each start.
const CommandHeader = "Agentenv-Command"

// CallProgress takes a ProgressQuery, and answers with a Progress for each of those commands that the agent knows.
const CallProgress = "/v1/progress"

// KeptOutput is how much of each end of a command's output the host's history has.
const KeptOutput = 32 << 10

// MaxProgressQuery is the most commands in a ProgressQuery, which keeps the answer within what the client reads.
const MaxProgressQuery = 8

// ProgressQuery has, by each command's ID, the offset up to which the host has its output.
type ProgressQuery map[string]int64

// Progress is what has become of a command that no client is listening to.
type Progress struct {
	Output []envd.Chunk `json:"output,omitempty"`
	// Total is the length of all its output so far.
	Total int64 `json:"total"`
	// End is nil while it runs.
	End     *envd.End `json:"end,omitempty"`
	EndedAt time.Time `json:"endedAt,omitzero"`
}

// Progress asks about commands.
func (c *Client) Progress(ctx context.Context, q ProgressQuery) (known map[string]Progress, err error) {
	err = c.query(ctx, CallProgress, q, &known)
	return known, refuseOld(err, "a record of output")
}
