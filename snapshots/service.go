package snapshots

import (
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"agentenv/internal/bucket"
	"agentenv/internal/byterange"
	"agentenv/internal/localrpc"
	"agentenv/internal/timing"
)

// Version 1 of the store's protocol.
const (
	callOpenSlot  = "/v1/slots/open"
	callCloseSlot = "/v1/slots/close"
	callAttach    = "/v1/slots/attach"
	callLabel     = "/v1/slots/label"
	callOccupied  = "/v1/slots/occupied"
	callWarm      = "/v1/slots/warm"
	callConsole   = "/v1/slots/console"
	callLayers    = "/v1/slots/layers"
	callReserve   = "/v1/reserve"
	callBegin     = "/v1/captures/begin"
	callAbort     = "/v1/captures/abort"
	callCommit    = "/v1/captures/commit"
	callSync      = "/v1/snapshots/sync"
	callPrepare   = "/v1/snapshots/prepare"
	callWarmAhead = "/v1/snapshots/warm"
	callDescribe  = "/v1/snapshots/describe"
	callDelete    = "/v1/snapshots/delete"
	callShares    = "/v1/snapshots/shares"
	callExport    = "/v1/snapshots/export"
	callAdopt     = "/v1/snapshots/adopt"
	callEvict     = "/v1/layers/evict"
	callInventory = "/v1/inventory"
	callStats     = "/v1/stats"

	// A store of the first release, which may still be running after an upgrade, lacks these. The client then falls back to older calls, where there are any.
	callImages        = "/v1/images"
	callAttachPatched = "/v1/slots/attach-patched"
	callDescribeSlot  = "/v1/slots/describe"
	callHalts         = "/v1/slots/halts"
	callDiskParts     = "/v1/captures/disk-parts"
	callFree          = "/v1/captures/free"
	callGrowth        = "/v1/captures/growth"
)

// Handler serves the store to Client.
func (s *Store) Handler() http.Handler {
	mux := http.NewServeMux()
	localrpc.Command(mux, callOpenSlot, s.OpenSlot)
	localrpc.Command(mux, callCloseSlot, func(name string) error { s.CloseSlot(name); return nil })
	localrpc.Query(mux, callAttach, func(a Attachment) (string, error) {
		a.Patchable = false
		attached, err := s.Attach(a)
		return attached.View, err
	})
	localrpc.Query(mux, callAttachPatched, s.Attach)
	localrpc.Command(mux, callLabel, s.Label)
	localrpc.Query(mux, callOccupied, s.Occupied)
	localrpc.Command(mux, callWarm, s.Warm)
	localrpc.Query(mux, callConsole, s.Console)
	localrpc.Query(mux, callLayers, func(localrpc.None) (map[string][]string, error) { return s.SlotLayers(), nil })
	localrpc.Command(mux, callReserve, s.SetReserve)
	localrpc.Query(mux, callBegin, s.BeginCapture)
	localrpc.Command(mux, callAbort, s.AbortCapture)
	localrpc.Query(mux, callDiskParts, s.capturer.diskParts)
	localrpc.Command(mux, callFree, s.capturer.free)
	localrpc.Query(mux, callGrowth, s.capturer.growth)
	localrpc.Query(mux, callCommit, s.CommitCapture)
	localrpc.Query(mux, callSync, func(id string) (time.Duration, error) {
		began := time.Now()
		err := s.Sync(id)
		return time.Since(began), err
	})
	localrpc.Query(mux, callPrepare, s.Prepare)
	localrpc.Command(mux, callWarmAhead, s.WarmPrepared)
	localrpc.Query(mux, callDescribe, s.Describe)
	localrpc.Command(mux, callDelete, s.Delete)
	localrpc.Query(mux, callExport, s.Export)
	localrpc.Command(mux, callAdopt, s.Adopt)
	localrpc.Command(mux, callEvict, s.Evict)
	localrpc.Query(mux, callShares, func(list []string) ([]Share, error) { return s.Shares(list), nil })
	localrpc.Query(mux, callInventory, func(localrpc.None) (Inventory, error) { return s.Inventory(), nil })
	localrpc.Query(mux, callImages, func(localrpc.None) (ImageUse, error) { return s.ImagesInUse(), nil })
	localrpc.Query(mux, callDescribeSlot, func(name string) (Platform, error) { return s.DescribeSlot(name), nil })
	localrpc.Handle(mux, callHalts, func(ctx context.Context, _ localrpc.None) ([]string, error) { return s.AwaitHalts(ctx) })
	localrpc.Query(mux, callStats, func(localrpc.None) (Stats, error) { return s.Stats(), nil })
	return mux
}

// Client calls a Store in another process. Its methods mean what the Store's do.
type Client struct {
	captureClient
	mountDir string
}

// NewClient returns a client of the store that listens at socket and is mounted below mountDir.
func NewClient(socket, mountDir string) *Client {
	return &Client{captureClient{localrpc.NewClient("store", socket)}, mountDir}
}

// SlotDirs returns the folder with a slot's memory, disk and console, and the one with its images.
func (c *Client) SlotDirs(name string) (vm, images string) {
	return filepath.Join(c.mountDir, vmsMount, name), filepath.Join(c.mountDir, imagesMount, name)
}

// DiskPath is a slot's writable drive.
func (c *Client) DiskPath(name string) string {
	return filepath.Join(c.mountDir, vmsMount, name, diskFile)
}

// PatchPath is the file with the content of Attached.Patch.
func (c *Client) PatchPath(name string) string {
	return filepath.Join(c.mountDir, vmsMount, name, patchFile)
}

// OpenSlot calls Store.OpenSlot.
func (c *Client) OpenSlot(ctx context.Context, name string) error {
	return c.rpc.Do(ctx, callOpenSlot, name)
}

// CloseSlot calls Store.CloseSlot.
func (c *Client) CloseSlot(ctx context.Context, name string) error {
	return c.rpc.Do(ctx, callCloseSlot, name)
}

// Attach calls Store.Attach.
func (c *Client) Attach(ctx context.Context, a Attachment) (attached Attached, err error) {
	if a.Patchable {
		attached, err = localrpc.Call[Attached](ctx, c.rpc, callAttachPatched, a)
		if !errors.Is(err, localrpc.ErrUnknownCall) {
			return attached, err
		}
	}
	attached.View, err = localrpc.Call[string](ctx, c.rpc, callAttach, a)
	return attached, err
}

// Warm calls Store.Warm.
func (c *Client) Warm(ctx context.Context, slot string, attached Attached) error {
	// Make the kernel look the inode up. The store cannot do that itself: a process that waits on its own mount cannot be killed.
	_, err := os.Stat(filepath.Join(c.ViewsDir(), attached.View))
	if errors.Is(err, os.ErrNotExist) {
		_, err = os.Stat(filepath.Join(c.mountDir, vmsMount, slot, memoryInFile))
	}
	if err != nil {
		return err
	}
	return c.rpc.Do(ctx, callWarm, slot)
}

// Prepare calls Store.Prepare, then warms the cache.
func (c *Client) Prepare(ctx context.Context, a Attachment) error {
	name, err := localrpc.Call[string](ctx, c.rpc, callPrepare, a)
	if err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(c.ViewsDir(), name)); err != nil {
		return err
	}
	return c.rpc.Do(ctx, callWarmAhead, a.Snapshot)
}

// ViewsDir has the memory of each snapshot that is open.
func (c *Client) ViewsDir() string { return filepath.Join(c.mountDir, vmsMount, viewsDir) }

// Label calls Store.Label.
func (c *Client) Label(ctx context.Context, a Attachment) error {
	return c.rpc.Do(ctx, callLabel, a)
}

// Occupied calls Store.Occupied.
func (c *Client) Occupied(ctx context.Context, slot string) (map[string][]byterange.Range, error) {
	return localrpc.Call[map[string][]byterange.Range](ctx, c.rpc, callOccupied, slot)
}

// ConsoleLines calls Store.Console.
func (c *Client) ConsoleLines(ctx context.Context, name string) ([]Line, error) {
	return localrpc.Call[[]Line](ctx, c.rpc, callConsole, name)
}

// Console is ConsoleLines as one text.
func (c *Client) Console(ctx context.Context, name string) (string, error) {
	lines, err := c.ConsoleLines(ctx, name)
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(line.Text + "\n")
	}
	return text.String(), err
}

// AwaitHalts calls Store.AwaitHalts.
func (c *Client) AwaitHalts(ctx context.Context) ([]string, error) {
	return localrpc.Call[[]string](ctx, c.rpc, callHalts, localrpc.None{})
}

// SlotLayers calls Store.SlotLayers.
func (c *Client) SlotLayers(ctx context.Context) (map[string][]string, error) {
	return localrpc.Call[map[string][]string](ctx, c.rpc, callLayers, localrpc.None{})
}

// SetReserve calls Store.SetReserve.
func (c *Client) SetReserve(ctx context.Context, bytes int64) error {
	return c.rpc.Do(ctx, callReserve, bytes)
}

// Sync calls Store.Sync.
func (c *Client) Sync(ctx context.Context, id string) error {
	writing, err := localrpc.Call[time.Duration](ctx, c.rpc, callSync, id)
	timing.Add(ctx, timing.Fsync, writing)
	return err
}

// Describe calls Store.Describe.
func (c *Client) Describe(ctx context.Context, id string) (Platform, error) {
	return localrpc.Call[Platform](ctx, c.rpc, callDescribe, id)
}

// Delete calls Store.Delete.
func (c *Client) Delete(ctx context.Context, id string) error { return c.rpc.Do(ctx, callDelete, id) }

// Export calls Store.Export.
func (c *Client) Export(ctx context.Context, id string) (Exported, error) {
	return localrpc.Call[Exported](ctx, c.rpc, callExport, id)
}

// Adopt calls Store.Adopt.
func (c *Client) Adopt(ctx context.Context, s Shared) error { return c.rpc.Do(ctx, callAdopt, s) }

// Evict calls Store.Evict.
func (c *Client) Evict(ctx context.Context, files map[string]bucket.File) error {
	return c.rpc.Do(ctx, callEvict, files)
}

// Shares calls Store.Shares.
func (c *Client) Shares(ctx context.Context, list []string) ([]Share, error) {
	return localrpc.Call[[]Share](ctx, c.rpc, callShares, list)
}

// Inventory calls Store.Inventory.
func (c *Client) Inventory(ctx context.Context) (Inventory, error) {
	return localrpc.Call[Inventory](ctx, c.rpc, callInventory, localrpc.None{})
}

// ImagesInUse calls Store.ImagesInUse.
func (c *Client) ImagesInUse(ctx context.Context) (ImageUse, error) {
	use, err := localrpc.Call[ImageUse](ctx, c.rpc, callImages, localrpc.None{})
	if !errors.Is(err, localrpc.ErrUnknownCall) {
		return use, err
	}
	inventory, err := c.Inventory(ctx)
	return inventory.imagesInUse(), err
}

// DescribeSlot calls Store.DescribeSlot.
func (c *Client) DescribeSlot(ctx context.Context, name string) (Platform, error) {
	platform, err := localrpc.Call[Platform](ctx, c.rpc, callDescribeSlot, name)
	if !errors.Is(err, localrpc.ErrUnknownCall) {
		return platform, err
	}
	inventory, err := c.Inventory(ctx)
	return inventory.Slots[name], err
}

// Stats calls Store.Stats.
func (c *Client) Stats(ctx context.Context) (Stats, error) {
	return localrpc.Call[Stats](ctx, c.rpc, callStats, localrpc.None{})
}
