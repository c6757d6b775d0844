package volumestore

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/url"
	"time"

	"agentenv/internal/localrpc"
	"agentenv/internal/volumestore/nfsd"
)

const (
	callCreate  = "/v1/volumes/create"
	callDelete  = "/v1/volumes/delete"
	callList    = "/v1/volumes/list"
	callReserve = "/v1/volumes/reserve"
	callNFS     = "/v1/volumes/nfs"
	callStat    = "/v1/content/stat"
	callChange  = "/v1/content/change"
	callRemove  = "/v1/content/remove"
	callReadDir = "/v1/content/readdir"
	callMkdir   = "/v1/content/mkdir"
	callRead    = "/v1/content/read"
	callWrite   = "/v1/content/write"
)

const peerName = "volume service"

// Client calls the volume service. A missing volume or path matches fs.ErrNotExist, a path that is taken
// localrpc.ErrExists, and a full volume syscall.ENOSPC.
type Client struct{ rpc *localrpc.Client }

// NewClient returns a client of the service at socket.
func NewClient(socket string) *Client { return &Client{localrpc.NewClient(peerName, socket)} }

// NewClientOver returns a client of the service that dial reaches.
func NewClientOver(dial func(context.Context) (net.Conn, error)) *Client {
	return &Client{localrpc.NewClientOver(peerName, dial)}
}

// Close drops the connections that are not in use.
func (c *Client) Close() { c.rpc.Close() }

type creation struct {
	ID         string `json:"id"`
	LimitBytes int64  `json:"limitBytes"`
}

// Create makes an empty volume, or sets the limit of one that exists.
func (c *Client) Create(ctx context.Context, id string, limitBytes int64) error {
	return c.rpc.Do(ctx, callCreate, creation{id, limitBytes})
}

// Delete removes a volume if it exists, and ends its connections. Its space is freed in the background.
func (c *Client) Delete(ctx context.Context, id string) error { return c.rpc.Do(ctx, callDelete, id) }

// List returns the bytes that each volume uses.
func (c *Client) List(ctx context.Context) (map[string]int64, error) {
	return localrpc.Call[map[string]int64](ctx, c.rpc, callList, localrpc.None{})
}

// SetReserve sets the free space that volumes must leave on the host's disk. The service forgets it when it ends.
func (c *Client) SetReserve(ctx context.Context, bytes int64) error {
	return c.rpc.Do(ctx, callReserve, bytes)
}

// DialNFS returns a connection on which one volume is served over NFS, and nothing else can be reached.
// Pass it to Introduce before a guest's bytes are copied to it.
func (c *Client) DialNFS(ctx context.Context, id string) (net.Conn, error) {
	return c.rpc.Dial(ctx, callNFS, id)
}

// Introduce tells the service which sandbox a connection from DialNFS belongs to, through any relays.
// The forks of a sandbox number their requests alike, so only this lets the service see that a request on a new connection is a repeat.
func Introduce(conn net.Conn, sandboxID string) error { return nfsd.Introduce(conn, sandboxID) }

// DialGone is DialNFS for a volume that has been deleted. A guest gets ESTALE from it, where it would otherwise wait for ever.
func DialGone() net.Conn {
	ours, theirs := net.Pipe()
	go nfsd.ServeGone(theirs)
	return ours
}

// Entry describes a path in a volume, in the shape of E2B's content API.
type Entry struct {
	Name string `json:"name"`
	// Type is file, directory, symlink or unknown.
	Type   string    `json:"type"`
	Path   string    `json:"path"`
	Size   int64     `json:"size"`
	Mode   uint32    `json:"mode"`
	UID    uint32    `json:"uid"`
	GID    uint32    `json:"gid"`
	Atime  time.Time `json:"atime"`
	Mtime  time.Time `json:"mtime"`
	Ctime  time.Time `json:"ctime"`
	Target string    `json:"target,omitempty"`
}

// Metadata is an owner and a mode. What is nil is left as it is, or gets its default.
type Metadata struct {
	UID  *uint32 `json:"uid,omitempty"`
	GID  *uint32 `json:"gid,omitempty"`
	Mode *uint32 `json:"mode,omitempty"`
}

// Request names a path in a volume, with the options of the calls that have any.
type Request struct {
	Volume string `json:"volume"`
	Path   string `json:"path"`
	Metadata
	// Force makes missing parents, and accepts a path that exists.
	Force bool `json:"force,omitempty"`
	// Depth is the number of levels that ReadDir lists.
	Depth int `json:"depth,omitempty"`
}

// query carries the request of a call whose body or answer is a stream.
func (r Request) query() string {
	text, _ := json.Marshal(r) // has only plain fields
	return "?request=" + url.QueryEscape(string(text))
}

// Stat describes a path. It does not follow a link at its end.
func (c *Client) Stat(ctx context.Context, r Request) (Entry, error) {
	return localrpc.Call[Entry](ctx, c.rpc, callStat, r)
}

// Change sets a path's owner or mode.
func (c *Client) Change(ctx context.Context, r Request) (Entry, error) {
	return localrpc.Call[Entry](ctx, c.rpc, callChange, r)
}

// Remove deletes a path and all that is below it.
func (c *Client) Remove(ctx context.Context, r Request) error { return c.rpc.Do(ctx, callRemove, r) }

// Mkdir makes a folder.
func (c *Client) Mkdir(ctx context.Context, r Request) (Entry, error) {
	return localrpc.Call[Entry](ctx, c.rpc, callMkdir, r)
}

// ReadDir returns a JSON array of Entry. It is a stream, since a folder can be of any size.
func (c *Client) ReadDir(ctx context.Context, r Request) (io.ReadCloser, error) {
	return c.rpc.Send(ctx, callReadDir+r.query(), nil)
}

// Read returns a file's content and its size.
func (c *Client) Read(ctx context.Context, r Request) (io.ReadCloser, int64, error) {
	body, err := c.rpc.Send(ctx, callRead+r.query(), nil)
	if err != nil {
		return nil, 0, err
	}
	var size int64
	if err := binary.Read(body, binary.BigEndian, &size); err != nil {
		_ = body.Close()
		return nil, 0, fmt.Errorf("call the %s: %w: %w", peerName, localrpc.ErrUnavailable, err)
	}
	return body, size, nil
}

// Write stores a file durably. Unless all of content arrives and fits, the path stays as it was.
func (c *Client) Write(ctx context.Context, r Request, content io.Reader) (Entry, error) {
	return localrpc.Upload[Entry](ctx, c.rpc, callWrite+r.query(), content)
}
