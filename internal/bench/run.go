package bench

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/admission"
	"agentenv/internal/guest/envd"
	"agentenv/internal/ids"
	"agentenv/internal/timing"
	"agentenv/snapshots"
	"agentenv/vmunit"
)

// Config says what to measure. The run must be on the server's host, as root, and nothing else should use the server meanwhile.
type Config struct {
	// Call makes a call on the local socket. HTTP reaches the same socket, as the host localhost.
	Call func(ctx context.Context, method, path string, in, out any) (http.Header, error)
	HTTP *http.Client

	Template string
	Rounds   int
	// Many is the size of the largest fork and of a burst.
	Many int
	// Idle and Slots are how many sandboxes, and how many slots, make a host dense.
	Idle, Slots int
	// Sleeps says that the server puts idle sandboxes to sleep.
	Sleeps bool
	// Step is told of each measurement, and runs it.
	Step func(title string, work func() error) error

	// These are for the baseline, and for looking at the server from outside.
	Driver vmunit.Driver
	// Supervisor is a plain one.
	Supervisor, ServerSupervisor vmunit.Supervisor
	Store                        *snapshots.Client
	DataDir                      string
	RunDir                       string
	Helpers                      []int
}

type measurement struct {
	name string
	// long ones are left out unless asked for.
	long bool
	run  func(*steps) error
}

var measurements = []measurement{
	{"lifecycle", false, measureLifecycle}, {"fork", false, measureForks}, {"pool", false, measurePool},
	{"burst", false, measureBurst}, {"io", false, measureIO}, {"memory", false, measureMemory},
	{"cold", true, measureCold}, {"writes", true, measureWrites}, {"depth", true, measureDepth},
	{"size", true, measureSize}, {"services", true, measureServices}, {"docker", true, measureDocker},
	{"density", true, measureDensity}, {"reclaim", true, measureReclaim},
}

// Names lists the measurements, with or without the long ones.
func Names(long bool) (names []string) {
	for _, m := range measurements {
		if long || !m.long {
			names = append(names, m.name)
		}
	}
	return names
}

// runner makes and times calls on the server. It records nothing.
type runner struct {
	Config
	ctx  context.Context
	mark string // in the metadata of this run's sandboxes
}

// Run makes the named measurements, and leaves nothing behind.
func Run(ctx context.Context, config Config, names []string) (report *Report, err error) {
	for _, name := range names {
		if !slices.Contains(Names(true), name) {
			return nil, fmt.Errorf("there is no measurement %q; choose from %s", name, strings.Join(Names(true), ", "))
		}
	}
	r := &runner{Config: config, ctx: ctx, mark: ids.New()}
	t := &steps{runner: r, report: &Report{Host: describeHost()}}
	defer func() {
		r.ctx = context.WithoutCancel(ctx)
		err = errors.Join(err, r.killAll(), t.bare.close())
	}()
	if err := describeServer(r, t.report); err != nil {
		return nil, err
	}
	for _, m := range measurements {
		if slices.Contains(names, m.name) {
			if err := config.Step("Measuring: "+m.name, func() error { return errors.Join(m.run(t), r.killAll()) }); err != nil {
				return nil, err
			}
		}
	}
	return t.report, nil
}

func describeHost() string {
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	_, model, _ := strings.Cut(string(cpuinfo), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	return fmt.Sprintf("%d cores of %s, %d MiB, Linux %s", runtime.NumCPU(), model, admission.LocalHost{}.Memory().TotalMiB, strings.TrimSpace(string(release)))
}

// describeServer fills in the head of a report. It also makes the first use of the template, which is not measured.
func describeServer(r *runner, report *Report) error {
	status, err := r.status()
	if err != nil {
		return err
	}
	s, _, err := r.create(nil)
	report.VMM = status.VMM
	report.Supervisor = status.Supervisor
	report.Template = fmt.Sprintf("template %s, with %d CPUs and %d MiB", r.Template, s.CPUCount, s.MemoryMB)
	if err != nil {
		return err
	}
	_, err = r.first(s)
	return errors.Join(err, r.killAll())
}

func (r *runner) status() (s httpapi.Status, err error) {
	_, err = r.Call(r.ctx, http.MethodGet, httpapi.AdminStatus, nil, &s)
	return s, err
}

// split is the time of a call, and the parts of it that are spent outside agentenv's own code.
type split struct{ total, vmm, guest, fsync, frozen time.Duration }

func (s split) ours() time.Duration { return s.total - s.vmm - s.guest - s.fsync }

func (s split) plus(other split) split {
	return split{s.total + other.total, s.vmm + other.vmm, s.guest + other.guest, s.fsync + other.fsync, s.frozen}
}

// timed runs a call that returns its parts. The time for which the VMM and the guest waited for the store counts as ours, not theirs.
func (r *runner) timed(call func() (map[timing.Part]time.Duration, error)) (split, error) {
	before, err1 := r.Store.Stats(r.ctx)
	began := time.Now()
	parts, err2 := call()
	s := split{time.Since(began), parts[timing.VMM], parts[timing.Guest], parts[timing.Fsync], parts[timing.Frozen]}
	after, err3 := r.Store.Stats(r.ctx)
	waited := after.Busy - before.Busy
	ofVMM := min(waited, s.vmm)
	s.vmm -= ofVMM
	s.guest = max(0, s.guest-(waited-ofVMM))
	return s, errors.Join(err1, err2, err3)
}

func (r *runner) post(path string, in, out any) (split, error) {
	return r.timed(func() (map[timing.Part]time.Duration, error) {
		header, err := r.Call(r.ctx, http.MethodPost, path, in, out)
		return timing.Parse(header.Get(timing.Header)), err
	})
}

const lifetime = 3600

type options = map[string]any

func (r *runner) request(extra options) options {
	request := options{"templateID": r.Template, "timeout": lifetime, "metadata": options{"bench": r.mark}}
	maps.Copy(request, extra)
	return request
}

func (r *runner) create(extra options) (s httpapi.Connection, took split, err error) {
	took, err = r.post("/v2/sandboxes", r.request(extra), &s)
	return s, took, err
}

func (r *runner) act(s httpapi.Connection, action string) (split, error) {
	request := options{}
	if action == "connect" {
		request["timeout"] = lifetime
	}
	return r.post("/sandboxes/"+s.SandboxID+"/"+action, request, nil)
}

func (r *runner) header(s httpapi.Connection) http.Header {
	return http.Header{httpapi.SandboxHeader: {s.SandboxID}, httpapi.TokenHeader: {s.EnvdAccessToken}}
}

// firstByte notes when it is first written to.
type firstByte struct{ at time.Time }

func (f *firstByte) Write(p []byte) (int, error) {
	if f.at.IsZero() && len(p) > 0 {
		f.at = time.Now()
	}
	return len(p), nil
}

// shell runs a script as the SDKs do, and returns the time to its first output.
func shell(ctx context.Context, agent *envd.Client, script string) (time.Duration, error) {
	var out firstByte
	var complaint strings.Builder
	began := time.Now()
	end, err := agent.Run(ctx, envd.Command{Cmd: "/bin/bash", Args: []string{"-l", "-c", script + " && echo done"}}, "", &out, &complaint)
	if err == nil && end.ExitCode != 0 {
		err = fmt.Errorf("%q ended with %s: %s", script, end.Status, complaint.String())
	}
	return out.at.Sub(began), err
}

func (r *runner) shell(s httpapi.Connection, script string) (time.Duration, error) {
	return shell(r.ctx, envd.NewClient(r.HTTP, "http://localhost", r.header(s)), script)
}

// first runs a trivial command, and times it to its first output.
func (r *runner) first(s httpapi.Connection) (split, error) {
	var output time.Duration
	took, err := r.timed(func() (_ map[timing.Part]time.Duration, err error) {
		output, err = r.shell(s, ":")
		return map[timing.Part]time.Duration{timing.Guest: output}, err
	})
	took.total = output
	return took, err
}

// settle waits until the slots of the VMs that have ended are gone and replaced, and the paused ones are warm,
// so that no sample pays for the one before.
func (r *runner) settle() error {
	for {
		status, err := r.status()
		if err != nil || status.Slots.Idle >= status.Slots.Wanted && status.Slots.Busy <= status.Running+status.Standby && status.Warming == 0 {
			time.Sleep(50 * time.Millisecond)
			return err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func (r *runner) kill(s httpapi.Connection) error {
	_, err := r.Call(r.ctx, http.MethodDelete, "/sandboxes/"+s.SandboxID, nil, nil)
	return err
}

func (r *runner) killAll() error {
	for {
		var page []httpapi.Connection
		if _, err := r.Call(r.ctx, http.MethodGet, "/v2/sandboxes?state=running,paused,lost&metadata=bench%3D"+r.mark, nil, &page); err != nil || len(page) == 0 {
			return err
		}
		for _, s := range page {
			if err := r.kill(s); err != nil {
				return err
			}
		}
	}
}
