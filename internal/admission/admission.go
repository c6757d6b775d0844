// Package admission decides whether the host and a team have room for one more VM, and keeps the host
// from running out of memory or disk space.
package admission

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/auth"
)

// The refusals that callers tell apart. Waiting can cure ErrFull, but not ErrQuota.
var (
	ErrFull  = errors.New("the host is full")
	ErrQuota = errors.New("over the team's quota")
)

// Limits decide when the host is full.
type Limits struct {
	// MaxRunning bounds the sandboxes that run at once. Paused ones do not count.
	MaxRunning int
	// MaxVCPUs bounds their CPUs together. Zero is no bound.
	MaxVCPUs int
	// No sandbox starts while the host has less available memory or free disk space than these.
	MinFreeMemoryMiB, MinFreeDiskMiB int
	// MemoryOvercommit bounds the RAM of all running guests, as a multiple of the host's. Zero is no bound.
	MemoryOvercommit float64
	// Queue is how long a start waits for room before it is refused.
	Queue time.Duration
}

// Config is what a Controller works with.
type Config struct {
	Limits
	Host  Host
	Quota func(team string) auth.Quota
	// Stored measures a team's use of the disk.
	Stored func(ctx context.Context, team string) (bytes int64, err error)
	// Charge counts bytes that are about to be stored until done is called, unless the team's captures would then take more than limit.
	// In that case done is nil, and captured is what they take now.
	Charge func(ctx context.Context, team string, bytes, limit int64) (done func(), captured int64, err error)
	// LoadElsewhere returns what a team runs on the other nodes of a cluster.
	LoadElsewhere func(team string) Load
}

// Controller counts the VMs that run or are starting.
type Controller struct {
	Config
	queue *queue
	// reserve is the disk space that is kept for pauses.
	reserve atomic.Int64

	mu     sync.Mutex
	total  Load
	byTeam map[string]Load
}

// New returns a controller that has counted no VM yet.
func New(config Config) *Controller {
	c := &Controller{Config: config, byTeam: map[string]Load{}}
	c.queue = newQueue(c)
	return c
}

// Request is a VM that a team wants to start.
type Request struct {
	Team string
	Load Load
	// Replaces is the load of a VM that will end once this one runs, as in a rollback.
	Replaces Load
	// NoWait refuses at once if there is no room.
	NoWait bool
}

// Grant counts one VM against the limits until it is closed.
type Grant struct {
	controller *Controller
	team       string
	load       Load
	once       sync.Once
}

// Close gives the room back. Only the first call has an effect.
func (g *Grant) Close() {
	g.once.Do(func() {
		c := g.controller
		c.mu.Lock()
		defer c.mu.Unlock()
		c.total = c.total.Minus(g.load)
		c.byTeam[g.team] = c.byTeam[g.team].Minus(g.load)
		c.queue.changed.Notify()
	})
}

// Admit counts a VM, after waiting up to Queue for room.
func (c *Controller) Admit(ctx context.Context, r Request) (*Grant, error) {
	if over := r.Load.exceeds(c.Quota(r.Team)); over != "" {
		return nil, fmt.Errorf("a sandbox of this size is %w of %s", ErrQuota, over)
	}
	if r.NoWait || c.Queue == 0 || r.Load == r.Replaces {
		c.queue.admitWaiting() // or the children of forks, which do not wait at first, would take all room from those that do
		return c.tryAdmit(r, c.readHost())
	}
	if c.queue.empty() {
		if grant, err := c.tryAdmit(r, c.readHost()); err == nil {
			return grant, nil
		}
	}
	if grant := c.queue.wait(ctx, r, c.Queue); grant != nil {
		return grant, nil
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return c.tryAdmit(r, c.readHost())
}

// AdmitBuild is Admit for the VM of a build, which also needs room on the disk for its team.
func (c *Controller) AdmitBuild(ctx context.Context, team string, load Load) (*Grant, error) {
	if err := c.CheckStored(ctx, team, 0); err != nil {
		return nil, err
	}
	return c.Admit(ctx, Request{Team: team, Load: load})
}

// Adopt counts a VM that is running already, whatever the limits.
func (c *Controller) Adopt(team string, load Load) *Grant {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.grantLocked(team, load)
}

func (c *Controller) grantLocked(team string, load Load) *Grant {
	c.total = c.total.Plus(load)
	c.byTeam[team] = c.byTeam[team].Plus(load)
	return &Grant{controller: c, team: team, load: load}
}

// hostState is one reading of the host's memory and disk.
type hostState struct {
	Memory
	diskShortage string
}

func (c *Controller) readHost() hostState { return hostState{c.Host.Memory(), c.diskShortage(0)} }

// floorMiB is the available memory below which nothing starts. It grows with the host, since a large one can fill faster.
func (c *Controller) floorMiB(host Memory) int { return max(c.MinFreeMemoryMiB, host.TotalMiB/16) }

// full reports whether no further VM fits, whatever its size and team.
func (c *Controller) full(host hostState) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return host.diskShortage != "" || host.AvailableMiB < c.floorMiB(host.Memory) || c.total.Sandboxes >= c.MaxRunning
}

func (c *Controller) tryAdmit(r Request, host hostState) (*Grant, error) {
	quota, elsewhere, floor := c.Quota(r.Team), c.LoadElsewhere(r.Team), c.floorMiB(host.Memory)
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.Load == r.Replaces {
		return c.grantLocked(r.Team, r.Load), nil
	}
	more := r.Load.Minus(r.Replaces)
	if err := c.byTeam[r.Team].Plus(elsewhere).Plus(more).Within(quota); err != nil {
		return nil, err
	}
	switch total := c.total.Plus(more); {
	case host.diskShortage != "":
		return nil, fullError("for its disk: %s", host.diskShortage)
	case host.AvailableMiB < floor:
		return nil, fullError("for its memory: %d MiB are available, and limits.min_free_memory_mib or a 16th of the host keeps %d free", host.AvailableMiB, floor)
	case total.Sandboxes > c.MaxRunning:
		return nil, fullError("(%d); pause or kill some, or raise limits.max_running", c.MaxRunning)
	case c.MaxVCPUs != 0 && total.VCPUs > c.MaxVCPUs:
		return nil, fullError("for its CPUs: guests would have %d, and limits.max_vcpus is %d", total.VCPUs, c.MaxVCPUs)
	case c.MemoryOvercommit != 0 && float64(total.MemoryMiB) > c.MemoryOvercommit*float64(host.TotalMiB):
		return nil, fullError("for its memory: guests would have %d MiB, and limits.memory_overcommit allows %g times the host's %d", total.MemoryMiB, c.MemoryOvercommit, host.TotalMiB)
	}
	return c.grantLocked(r.Team, r.Load), nil
}

// Load returns what a team runs on this host.
func (c *Controller) Load(team string) Load {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byTeam[team]
}

// HasSpareMemory reports whether the host can afford work that nobody has asked for yet.
func (c *Controller) HasSpareMemory() bool {
	host := c.Host.Memory()
	return host.AvailableMiB >= 2*c.floorMiB(host)
}

// Room is what a host can take.
type Room struct {
	// Capacity has zeros where there is no limit.
	Capacity Load `json:"capacity"`
	Memory
	// Full says why nothing can start, whatever the counts.
	Full string `json:"full,omitempty"`
}

// Room returns the present figures.
func (c *Controller) Room() Room {
	host := c.readHost()
	room := Room{Memory: host.Memory, Capacity: Load{c.MaxRunning, c.MaxVCPUs, int(c.MemoryOvercommit * float64(host.TotalMiB))}}
	switch {
	case host.diskShortage != "":
		room.Full = "its disk is full"
	case host.AvailableMiB < c.floorMiB(host.Memory):
		room.Full = "its memory is full"
	}
	return room
}
