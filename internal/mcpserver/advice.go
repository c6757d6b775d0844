package mcpserver

import (
	"context"
	"errors"
	"net/http"
	"strings"
)

// advised is an error with what the agent can do about it.
type advised struct {
	error
	next string
}

func (a advised) Unwrap() error { return a.error }

func advise(err error, next string) error { return advised{err, next} }

// adviseOn adds advice to a refusal with a status that has none yet, and passes any other error on.
func adviseOn(err error, status int, next string) error {
	if _, has := errors.AsType[advised](err); has || statusOf(err) != status {
		return err
	}
	return advise(err, next)
}

func adviceFor(err error) string {
	if a, ok := errors.AsType[advised](err); ok {
		return a.next
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return "Ask for less at once, or call list_sandboxes to see whether the sandbox is still there."
	}
	switch statusOf(err) {
	case 0:
		return "Try once more. If that fails too, ask the user to check the agentenv server, and E2B_API_URL in this MCP server's configuration."
	case http.StatusBadRequest:
		if strings.HasPrefix(err.Error(), "timeout must be") { // which is not an argument of any tool
			return "That is the server's limit on --idle plus a command's timeout_seconds. Lower timeout_seconds, or ask the user to lower --idle."
		}
		return "Change the arguments and call again."
	case http.StatusUnauthorized:
		return "Ask the user to put a valid E2B_API_KEY in this MCP server's configuration."
	case http.StatusForbidden:
		return "If this is a quota, make room with kill_sandbox or delete_checkpoint. Otherwise ask the user for a key that may do it."
	case http.StatusTooManyRequests:
		return "Wait a few seconds and call again, or make room with kill_sandbox."
	case http.StatusInsufficientStorage:
		return "Make room with delete_checkpoint or kill_sandbox."
	case http.StatusNotFound, http.StatusConflict, http.StatusBadGateway:
		return "Call list_sandboxes to see the sandbox's state. rollback brings back one that is lost or stuck."
	}
	return "Try once more, and tell the user if that fails too."
}

// explain is all that the agent is told of an error.
func explain(err error) string { return clip(err.Error(), maxMessage) + "\n" + adviceFor(err) }
