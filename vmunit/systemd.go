package vmunit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	sd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"golang.org/x/sync/semaphore"
)

// maxCalls is well below the 128 answers that the system bus lets a connection wait for. Calls whose callers have given up count there too.
const maxCalls = 32

// systemd supervises with transient units.
type systemd struct {
	storeUnit string
	calls     *semaphore.Weighted

	mu   sync.Mutex
	conn *sd.Conn
}

// SystemdRunning reports whether systemd is this host's init.
func SystemdRunning() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

// NewSystemd returns a supervisor whose VM units are bound to the service named store.
func NewSystemd(store string) (Supervisor, error) {
	s := &systemd{storeUnit: store + ".service", calls: semaphore.NewWeighted(maxCalls)}
	_, err := s.bus()
	return s, err
}

func (*systemd) Name() string { return "systemd" }

func (s *systemd) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != nil {
		s.conn.Close()
	}
}

// bus returns the connection, making it anew after the bus has been restarted.
func (s *systemd) bus() (*sd.Conn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != nil && s.conn.Connected() {
		return s.conn, nil
	}
	if s.conn != nil {
		s.conn.Close()
	}
	var err error
	// This context is the connection's lifetime.
	if s.conn, err = sd.NewWithContext(context.Background()); err != nil {
		return nil, fmt.Errorf("connect to systemd over D-Bus: %w", err)
	}
	return s.conn, nil
}

// call runs fn with the connection, once fewer than maxCalls others are running.
func (s *systemd) call(ctx context.Context, fn func(*sd.Conn) error) error {
	if err := s.calls.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.calls.Release(1)
	conn, err := s.bus()
	if err != nil {
		return err
	}
	return fn(conn)
}

// query is like call, for a function with a result.
func query[T any](ctx context.Context, s *systemd, fn func(*sd.Conn) (T, error)) (result T, err error) {
	err = s.call(ctx, func(conn *sd.Conn) (err error) { result, err = fn(conn); return err })
	return result, err
}

// UnitName returns the name of a slot's unit.
func UnitName(slot string) string { return "agentenv-vm-" + slot + ".service" }

// job is a call that makes systemd queue a job.
type job func(conn *sd.Conn, result chan<- string) (int, error)

// await queues a job and waits for its end. The unit's state tells how it went.
func (s *systemd) await(ctx context.Context, queue job) error {
	result := make(chan string, 1) // an unread channel would block every other job
	if _, err := query(ctx, s, func(conn *sd.Conn) (int, error) { return queue(conn, result) }); err != nil {
		return err
	}
	select {
	case <-result:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// start starts a unit, a transient one if it is given properties, and returns its process once that has been executed.
func (s *systemd) start(ctx context.Context, unit string, properties []sd.Property) (*Process, error) {
	err := s.await(ctx, func(conn *sd.Conn, result chan<- string) (int, error) {
		if properties == nil {
			return conn.StartUnitContext(ctx, unit, "fail", result)
		}
		return conn.StartTransientUnitContext(ctx, unit, "fail", properties, result)
	})
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", unit, err)
	}
	p, err := s.mainProcess(ctx, unit)
	if p == nil && err == nil {
		err = fmt.Errorf("%[1]s did not start; see journalctl -u %[1]s", unit)
	}
	return p, err
}

// unlessMissing drops the error for a unit that does not exist.
func unlessMissing(err error) error {
	if refusal, ok := errors.AsType[dbus.Error](err); ok && refusal.Name == "org.freedesktop.systemd1.NoSuchUnit" {
		return nil
	}
	return err
}

// releaseVM does not wait for its job. At shutdown systemd runs that job only after this process has ended, so waiting would deadlock.
func (s *systemd) releaseVM(ctx context.Context, name string) error {
	return s.call(ctx, func(conn *sd.Conn) error {
		_, err := conn.StopUnitContext(ctx, UnitName(name), "replace", nil)
		return errors.Join(unlessMissing(err), unlessMissing(conn.ResetFailedUnitContext(ctx, UnitName(name))))
	})
}

// vmEndCause relies on RemainAfterExit: a unit whose process ended by itself stays, and only a stop job takes it away.
func (s *systemd) vmEndCause(ctx context.Context, name string) string {
	for {
		unit, err := query(ctx, s, func(conn *sd.Conn) (map[string]any, error) { return conn.GetAllPropertiesContext(ctx, UnitName(name)) })
		switch {
		case err != nil:
			return ""
		case unit["MainPID"] != uint32(0), unit["ActiveState"] == "deactivating": // systemd has not caught up yet
			time.Sleep(10 * time.Millisecond)
		case unit["Result"] == "oom-kill":
			return "the host's OOM killer ended its VMM"
		case unit["Result"] == "success" && unit["ActiveState"] != "active":
			return "its unit " + UnitName(name) + " was stopped on the host"
		default:
			return ""
		}
	}
}

func (s *systemd) mainProcess(ctx context.Context, unit string) (*Process, error) {
	property, err := query(ctx, s, func(conn *sd.Conn) (*sd.Property, error) { return conn.GetServicePropertyContext(ctx, unit, "MainPID") })
	if err != nil {
		return nil, fmt.Errorf("ask about %s: %w", unit, err)
	}
	pid, _ := property.Value.Value().(uint32)
	if pid == 0 {
		return nil, nil
	}
	p, err := watch(int(pid))
	if errors.Is(err, syscall.ESRCH) {
		return nil, nil
	}
	return p, err
}

func (s *systemd) findVM(ctx context.Context, name, _ string) (*Process, error) {
	return s.mainProcess(ctx, UnitName(name))
}

func (s *systemd) startVM(ctx context.Context, spec unitSpec) (p *Process, uid, gid int, err error) {
	properties, err := vmProperties(spec, s.storeUnit)
	if err != nil {
		return nil, 0, 0, err
	}
	if p, err = s.start(ctx, UnitName(spec.Name), properties); err != nil {
		return nil, 0, 0, err
	}
	// systemd picks a dynamic user only as the unit starts.
	var stat syscall.Stat_t
	if err := syscall.Stat(fmt.Sprintf("/proc/%d", p.PID), &stat); err != nil {
		p.Signal(syscall.SIGKILL)
		return nil, 0, 0, fmt.Errorf("find the VMM's user: %w", err)
	}
	return p, int(stat.Uid), int(stat.Gid), nil
}

func (s *systemd) updateVM(ctx context.Context, name, description string, l *limits) error {
	properties := []sd.Property{sd.PropDescription(description)}
	if l != nil {
		properties = append(properties, l.properties()...)
	}
	return s.call(ctx, func(conn *sd.Conn) error {
		return conn.SetUnitPropertiesContext(ctx, UnitName(name), true, properties...)
	})
}

func (s *systemd) weighVM(ctx context.Context, name string, weight int) error {
	return s.call(ctx, func(conn *sd.Conn) error {
		return unlessMissing(conn.SetUnitPropertiesContext(ctx, UnitName(name), true, property("CPUWeight", uint64(weight))))
	})
}

func (*systemd) vmCgroup(name string) string { return "/sys/fs/cgroup/" + slice + "/" + UnitName(name) }

func (s *systemd) startService(ctx context.Context, svc Service) (*Process, error) {
	unit := svc.Name + ".service"
	known, err := query(ctx, s, func(conn *sd.Conn) (map[string]any, error) { return conn.GetUnitPropertiesContext(ctx, unit) })
	if err != nil {
		return nil, fmt.Errorf("ask about %s: %w", unit, err)
	}
	if known["LoadState"] != "not-found" && known["Transient"] == false { // the package has installed it
		return s.start(ctx, unit, nil)
	}
	// The name is free only once a unit that died, and those bound to it, have wound down.
	if err := s.await(ctx, func(conn *sd.Conn, result chan<- string) (int, error) {
		return conn.StopUnitContext(ctx, unit, "replace", result)
	}); unlessMissing(err) != nil {
		return nil, err
	}
	properties := []sd.Property{
		sd.PropDescription(svc.Description), command("ExecStart", svc.Argv), sd.PropType("exec"), sd.PropSlice(slice),
		property("CollectMode", "inactive-or-failed"),
		// It gets the network that the server has, but the host's mounts, where the VM units must find the store's.
		property("NetworkNamespacePath", fmt.Sprintf("/proc/%d/ns/net", os.Getpid())),
		property("PrivateMounts", false),
	}
	if svc.Cleanup != nil {
		properties = append(properties, command("ExecStopPost", svc.Cleanup))
	}
	return s.start(ctx, unit, properties)
}

func property(name string, value any) sd.Property {
	return sd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

// command keeps systemd from expanding variables in the arguments.
func command(name string, argv []string) sd.Property {
	literal := []string{argv[0]}
	for _, arg := range argv[1:] {
		literal = append(literal, strings.ReplaceAll(arg, "$", "$$"))
	}
	// The library calls the flag uncleanIsFailure, but it makes any exit count as a success. No failed unit is then left behind.
	return sd.Property{Name: name, Value: sd.PropExecStart(literal, true).Value}
}
