package guest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"agentenv/internal/guest/overlay"
)

// These calls are the methods of overlay.Tree. Each answers with one JSON value after another.
const (
	CallChanges  = "/v1/changes"
	CallDescribe = "/v1/describe"
	CallHash     = "/v1/hash"
	CallRead     = "/v1/read"
)

// CallLayer answers with the tar of an overlay.Layer.
const CallLayer = "/v1/layer"

const (
	// MaxFiles bounds the files that the host takes from one call.
	MaxFiles = 1_000_000
	// MaxRead is the most that CallRead gives of a file.
	MaxRead = 1 << 20

	maxListBytes = 256 << 20
)

// ErrTooManyFiles means that a guest has more to tell than the host takes.
var ErrTooManyFiles = fmt.Errorf("more than %d files, or %d MiB of their names, would have to be compared; choose a path", MaxFiles, maxListBytes>>20)

func collect[T any](ctx context.Context, c *Client, path string, in any, most int) (all []T, err error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	answer, err := c.open(ctx, path, bytes.NewReader(body))
	if err != nil {
		return nil, refuseOld(err, "a list of changes")
	}
	defer answer.Body.Close()
	limited := &io.LimitedReader{R: answer.Body, N: maxListBytes}
	for values := json.NewDecoder(limited); ; {
		var value T
		switch err := values.Decode(&value); {
		case limited.N == 0 || err == nil && len(all) == most:
			return nil, ErrTooManyFiles
		case errors.Is(err, io.EOF):
			return all, nil
		case err != nil:
			return nil, fmt.Errorf("read the guest's files: %w", err)
		}
		all = append(all, value)
	}
}

// Changes is overlay.Tree.Changes.
func (c *Client) Changes(ctx context.Context, under string) ([]overlay.File, error) {
	return collect[overlay.File](ctx, c, CallChanges, []byte(under), MaxFiles)
}

// Describe is overlay.Tree.Describe.
func (c *Client) Describe(ctx context.Context, wanted []overlay.Wanted) ([]overlay.File, error) {
	return collect[overlay.File](ctx, c, CallDescribe, wanted, MaxFiles)
}

func (c *Client) forEach(ctx context.Context, call string, paths [][]byte) ([][]byte, error) {
	answers, err := collect[[]byte](ctx, c, call, paths, len(paths))
	if err == nil && len(answers) != len(paths) {
		err = errors.New("the guest has left files out of its answer")
	}
	return answers, err
}

// Hash is overlay.Tree.Hash for several files.
func (c *Client) Hash(ctx context.Context, paths [][]byte) ([][]byte, error) {
	return c.forEach(ctx, CallHash, paths)
}

// Read is overlay.Tree.Read for several files.
func (c *Client) Read(ctx context.Context, paths [][]byte) ([][]byte, error) {
	return c.forEach(ctx, CallRead, paths)
}

// Layer returns the tar of an overlay.Layer.
func (c *Client) Layer(ctx context.Context) (io.ReadCloser, error) {
	answer, err := c.open(ctx, CallLayer, nil)
	if err != nil {
		return nil, err
	}
	return answer.Body, nil
}

// CanInspect fails with ErrOldAgent for an agent that has none of these calls.
func CanInspect(ctx context.Context, agent *Client) error {
	_, err := agent.Describe(ctx, nil)
	return err
}
