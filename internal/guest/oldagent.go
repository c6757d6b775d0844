package guest

import (
	"errors"
	"fmt"
	"net/http"
)

// ErrOldAgent means that a guest was started by a release whose agent lacks a feature.
var ErrOldAgent = errors.New("the agent in this guest is from an earlier release")

func isUnknownCall(err error) bool {
	r, ok := errors.AsType[refusal](err)
	return ok && r.status == http.StatusNotFound
}

// ignoreUnknown drops the error of an agent that is older than the call.
func ignoreUnknown(err error) error {
	if isUnknownCall(err) {
		return nil
	}
	return err
}

// refuseOld explains the error of an agent that is older than a call which the sandbox cannot do without.
func refuseOld(err error, feature string) error {
	if isUnknownCall(err) {
		return fmt.Errorf("%w, which lacks %s; build its template again, or start the sandbox from its disk", ErrOldAgent, feature)
	}
	return err
}
