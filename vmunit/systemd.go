package vmunit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	sd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

// systemd supervises with transient units.
type systemd struct {
	storeUnit string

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
	s := &systemd{storeUnit: store + ".service"}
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

func vmUnit(slot string) string { return "agentenv-vm-" + slot + ".service" }

// start runs a transient unit and returns its process once that has been executed.
func (s *systemd) start(ctx context.Context, unit string, properties []sd.Property) (*Process, error) {
	conn, err := s.bus()
	if err != nil {
		return nil, err
	}
	result := make(chan string, 1) // an unread channel would block every other job
	if _, err := conn.StartTransientUnitContext(ctx, unit, "fail", properties, result); err != nil {
		return nil, fmt.Errorf("start %s: %w", unit, err)
	}
	select {
	case <-result:
		p, err := s.mainProcess(ctx, unit)
		if p == nil && err == nil {
			err = fmt.Errorf("%[1]s did not start; see journalctl -u %[1]s", unit)
		}
		return p, err
	case <-ctx.Done():
		return nil, errors.Join(context.Cause(ctx), s.stop(context.WithoutCancel(ctx), unit, nil))
	}
}

func (s *systemd) stop(ctx context.Context, unit string, result chan<- string) error {
	conn, err := s.bus()
	if err == nil {
		_, err = conn.StopUnitContext(ctx, unit, "replace", result)
	}
	return err
}

func (s *systemd) mainProcess(ctx context.Context, unit string) (*Process, error) {
	conn, err := s.bus()
	if err != nil {
		return nil, err
	}
	property, err := conn.GetServicePropertyContext(ctx, unit, "MainPID")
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
	return s.mainProcess(ctx, vmUnit(name))
}

func (s *systemd) startVM(ctx context.Context, spec unitSpec) (p *Process, uid, gid int, err error) {
	properties, err := vmProperties(spec, s.storeUnit)
	if err != nil {
		return nil, 0, 0, err
	}
	if p, err = s.start(ctx, vmUnit(spec.Name), properties); err != nil {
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

func (s *systemd) claimVM(ctx context.Context, name, description string, size Size, overheadMiB int) error {
	conn, err := s.bus()
	if err != nil {
		return err
	}
	const oneCPU = 1_000_000 // microseconds each second
	return conn.SetUnitPropertiesContext(ctx, vmUnit(name), true,
		sd.PropDescription(description),
		// The 64th part is for the host's page tables and KVM's.
		property("MemoryMax", uint64(size.MemoryMiB+size.MemoryMiB/64+overheadMiB)<<20),
		// One more for the thread that serves the devices.
		property("CPUQuotaPerSecUSec", uint64(size.VCPUs+1)*oneCPU),
	)
}

func (s *systemd) startService(ctx context.Context, svc Service) (*Process, error) {
	unit := svc.Name + ".service"
	// The name is free only once a unit that died, and those bound to it, have wound down.
	stopped := make(chan string, 1)
	if s.stop(ctx, unit, stopped) == nil {
		select {
		case <-stopped:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return s.start(ctx, unit, []sd.Property{
		sd.PropDescription(svc.Description), execStart(svc.Argv), sd.PropType("exec"), sd.PropSlice(slice),
		property("CollectMode", "inactive-or-failed"),
		// It gets the network that the server has, but the host's mounts, where the VM units must find the store's.
		property("NetworkNamespacePath", fmt.Sprintf("/proc/%d/ns/net", os.Getpid())),
		property("PrivateMounts", false),
	})
}

func property(name string, value any) sd.Property {
	return sd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

// execStart keeps systemd from expanding variables in the arguments.
func execStart(argv []string) sd.Property {
	literal := []string{argv[0]}
	for _, arg := range argv[1:] {
		literal = append(literal, strings.ReplaceAll(arg, "$", "$$"))
	}
	return sd.PropExecStart(literal, true)
}
