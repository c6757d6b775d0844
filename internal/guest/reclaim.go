package guest

import (
	"context"

	"agentenv/internal/byterange"
	"agentenv/internal/guest/memmap"
)

// The agent of the first release lacks these calls.
const (
	// CallMemmap answers with a memmap.Map, or with nothing if the kernel does not describe itself.
	CallMemmap = "/v1/memmap"
	// CallFreeBlocks takes a byterange.Set of the writable drive, and answers with the part of it that the filesystem does not use.
	CallFreeBlocks = "/v1/free-blocks"
)

// MaxFreeRanges bounds a list of free pages or blocks. Past it, the smallest are left out.
const MaxFreeRanges = 32768

// Frozen is the answer to a Freeze with Report set.
type Frozen struct {
	Memmap *memmap.Map `json:"memmap,omitempty"`
	// DiskFreed says that CallFreeBlocks may find enough to be worth its time.
	DiskFreed bool `json:"diskFreed,omitempty"`
}

// Memmap returns where the guest keeps track of its free pages, or nil if it cannot say.
func (c *Client) Memmap(ctx context.Context) (m *memmap.Map, err error) {
	err = c.query(ctx, CallMemmap, struct{}{}, &m)
	return m, ignoreUnknown(err)
}

// FreeBlocks returns blocks of the writable drive that were free at some moment during the call, also after a replay of the journal.
func (c *Client) FreeBlocks(ctx context.Context, within byterange.Set) (free []byterange.Range, err error) {
	err = c.query(ctx, CallFreeBlocks, within, &free)
	return free[:min(len(free), MaxFreeRanges)], err
}
