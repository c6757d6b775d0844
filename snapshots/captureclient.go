package snapshots

import (
	"context"
	"errors"

	"agentenv/internal/byterange"
	"agentenv/internal/localrpc"
)

// captureClient is the part of a Client that takes a slot through a capture.
type captureClient struct{ rpc *localrpc.Client }

// BeginCapture calls Store.BeginCapture.
func (c captureClient) BeginCapture(ctx context.Context, b Begin) (full bool, err error) {
	return localrpc.Call[bool](ctx, c.rpc, callBegin, b)
}

// AbortCapture calls Store.AbortCapture.
func (c captureClient) AbortCapture(ctx context.Context, name string) error {
	return c.rpc.Do(ctx, callAbort, name)
}

// CommitCapture calls Store.CommitCapture.
func (c captureClient) CommitCapture(ctx context.Context, commit Commit) (Captured, error) {
	return localrpc.Call[Captured](ctx, c.rpc, callCommit, commit)
}

// DiskParts returns the parts of the disk that are worth looking for free blocks in.
func (c captureClient) DiskParts(ctx context.Context, slot string) (byterange.Set, error) {
	parts, err := localrpc.Call[byterange.Set](ctx, c.rpc, callDiskParts, slot)
	return parts, ignoreUnknown(err)
}

// LeaveOut leaves free pages or blocks out of the capture.
func (c captureClient) LeaveOut(ctx context.Context, f Free) error {
	return ignoreUnknown(c.rpc.Do(ctx, callFree, f))
}

// Growth returns bytes, and less than zero if the capture frees more than it adds.
func (c captureClient) Growth(ctx context.Context, g Growth) (int64, error) {
	bytes, err := localrpc.Call[int64](ctx, c.rpc, callGrowth, g)
	return bytes, ignoreUnknown(err)
}

// ignoreUnknown is for the calls that a capture can do without while the store is still of an earlier release.
func ignoreUnknown(err error) error {
	if errors.Is(err, localrpc.ErrUnknownCall) {
		return nil
	}
	return err
}
