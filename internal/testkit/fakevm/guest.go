package fakevm

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/testkit/memnet"
	"agentenv/snapshots"
	"agentenv/vmunit/network"
)

// Every guest has a web server on these ports, which answers with the request's host and headers as JSON.
const (
	WebPort = 8080
	// LoopbackPort can be reached only through the agent.
	LoopbackPort = 9090
)

// guestState is the part of a guest's memory that is not files.
type guestState struct {
	Env          map[string]string
	Root         guest.Root
	Log          []guest.LogLine
	AllocatedMiB int64
	Frozen       bool
	Halted       bool
	// InitFailure is the output of an entrypoint that has failed.
	InitFailure string
	CA          string
	Volumes     []guest.VolumeMount
}

func (s guestState) clone() guestState {
	s.Env, s.Log = maps.Clone(s.Env), slices.Clone(s.Log)
	return s
}

// vm is a VMM, its guest and its slot in the store. The host's lock guards it.
type vm struct {
	host *Host
	name string
	life context.Context
	end  context.CancelCauseFunc
	// changed is broadcast when a waiting request may go on, or should give up.
	changed *sync.Cond
	servers map[int]*memnet.Server
	// gateway has the host's ports that the guest can reach.
	gateway map[int]*memnet.Listener
	egress  network.Egress
	paused  bool
	lingers bool
	// packets counts the connections that have been tried.
	packets uint64
	console []snapshots.Line
	// dialing has the guest's attempts to connect to the host.
	dialing chan chan net.Conn

	state guestState
	// busy keeps the agent from answering a freeze. Unlike a halt, it does not outlast a restore.
	busy bool
	// memory has the files of /dev/shm and those that have not been synced, and dirty those of them that changed since the last save.
	memory, disk map[string]string
	dirty        map[string]bool

	platform                    snapshots.Platform
	base, saved                 *snapshot
	capturing, needsFullCapture bool
}

func newVM(h *Host, name string) *vm {
	vm := &vm{
		host: h, name: name, changed: sync.NewCond(&h.mu), state: guestState{Env: map[string]string{}},
		memory: map[string]string{}, disk: map[string]string{}, dirty: map[string]bool{}, dialing: make(chan chan net.Conn),
		gateway: map[int]*memnet.Listener{},
	}
	vm.life, vm.end = context.WithCancelCause(context.Background())
	return vm
}

func (vm *vm) kill(reason error) {
	vm.host.mu.Lock()
	defer vm.host.mu.Unlock()
	vm.end(reason)
	vm.changed.Broadcast()
	if vm.lingers && vm.host.vms[vm.name] != nil {
		vm.host.lingering[vm.name] = vm
	}
	delete(vm.host.vms, vm.name)
	for _, server := range vm.servers {
		server.Close()
	}
}

func (vm *vm) disconnect() {
	for _, server := range vm.servers {
		server.Disconnect()
	}
}

// when runs fn, with the host locked, once the guest runs and ready is true. It reports false if the VM or ctx ends first.
func (vm *vm) when(ctx context.Context, ready func() bool, fn func()) bool {
	defer context.AfterFunc(ctx, func() { vm.host.locked(vm.changed.Broadcast) })()
	vm.host.mu.Lock()
	defer vm.host.mu.Unlock()
	for ctx.Err() == nil && vm.life.Err() == nil {
		if !vm.paused && !vm.state.Halted && ready() {
			fn()
			vm.changed.Broadcast()
			return true
		}
		vm.changed.Wait()
	}
	return false
}

// handle serves one call of the control protocol. fn returns the answer, or nil.
func handle[In any](vm *vm, mux *http.ServeMux, path string, fn func(In) any) {
	mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		var in In
		body, _ := io.ReadAll(r.Body)
		if raw, isRaw := any(&in).(*rawRequest); isRaw {
			*raw = rawRequest{r.URL.Query(), string(body)}
		} else if err := json.Unmarshal(body, &in); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		var out any
		if !vm.when(r.Context(), func() bool { return !vm.busy || path != guest.CallFreeze }, func() { out = fn(in) }) {
			panic(http.ErrAbortHandler)
		}
		if out == nil {
			w.WriteHeader(http.StatusNoContent)
			return
		}
		_ = json.NewEncoder(w).Encode(out)
	})
}

type rawRequest struct {
	query url.Values
	body  string
}

// run starts the guest's servers.
func (vm *vm) run() {
	vm.console = append(vm.console, snapshots.Line{Time: time.Now().UTC(), Text: "running in " + vm.name})
	web := memnet.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Host", r.Host)
		_ = json.NewEncoder(w).Encode(r.Header)
	}))
	agent := http.NewServeMux()
	agent.Handle(envd.ProcessStart, connect.NewServerStreamHandler(envd.ProcessStart, vm.startProcess, envd.HandlerOptions()))
	agent.HandleFunc("/files", vm.transferFile)
	agent.HandleFunc("GET "+envd.Archive, vm.sendArchive)
	agent.Handle("/", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }))
	vm.servers = map[int]*memnet.Server{guest.ControlPort: memnet.Serve(vm.control(web)), guest.EnvdPort: memnet.Serve(agent), WebPort: web}
}

func (vm *vm) control(web *memnet.Server) http.Handler {
	mux := http.NewServeMux()
	handle(vm, mux, guest.CallWake, func(w guest.Wake) any {
		maps.Copy(vm.state.Env, w.Env)
		vm.state.Frozen = w.StayFrozen
		vm.state.Volumes = slices.DeleteFunc(slices.Clone(vm.state.Volumes), func(m guest.VolumeMount) bool { return !slices.Contains(w.Volumes, m) })
		return nil
	})
	handle(vm, mux, guest.CallMount, func(m guest.Mount) any { vm.state.Root = m.Root; vm.startInit(m); return nil })
	handle(vm, mux, guest.CallReady, func(struct{}) any { return guest.Readiness{Failure: vm.state.InitFailure} })
	handle(vm, mux, guest.CallFreeze, func(guest.Freeze) any { vm.state.Frozen = true; return nil })
	handle(vm, mux, guest.CallThaw, func(guest.Freeze) any { vm.state.Frozen = false; return nil })
	handle(vm, mux, guest.CallTrust, func(t guest.Trust) any { vm.state.CA = t.CA; return guest.Trusted{} })
	handle(vm, mux, guest.CallVolumes, func(mounts []guest.VolumeMount) any { vm.state.Volumes = mounts; return nil })
	handle(vm, mux, guest.CallClock, func(int64) any { return nil })
	handle(vm, mux, guest.CallFlush, func(struct{}) any { vm.sync(); return nil })
	handle(vm, mux, guest.CallPrepare, func(p guest.Prepare) any {
		return guest.Prepared{Home: "/home/" + p.User, FreeBytes: uint64(vm.platform.DiskMiB) << 20}
	})
	handle(vm, mux, guest.CallActivity, func(q guest.ActivityQuery) any {
		if q.Log {
			return guest.Activity{Log: slices.Clone(vm.state.Log)}
		}
		return guest.Activity{Samples: []guest.Sample{{Unix: time.Now().Unix(), CPUs: vm.platform.VCPUs}}}
	})
	// The archive is not unpacked: it becomes the content of the target.
	handle(vm, mux, guest.CallCopy, func(r rawRequest) any {
		var spec guest.Copy
		_ = json.Unmarshal([]byte(r.query.Get("spec")), &spec)
		vm.write(spec.Target, r.body)
		return nil
	})
	mux.HandleFunc(guest.CallTunnel, func(w http.ResponseWriter, r *http.Request) { tunnel(w, r, web) })
	vm.serveFiles(mux)
	handle(vm, mux, guest.CallListen, func(int) any { return nil })
	mux.HandleFunc(guest.CallAccept, vm.accept)
	return mux
}

func tunnel(w http.ResponseWriter, r *http.Request, web *memnet.Server) {
	if r.URL.Query().Get("port") != strconv.Itoa(LoopbackPort) {
		http.Error(w, "nothing listens there", http.StatusBadGateway)
		return
	}
	inner, err := web.Dial(r.Context())
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	defer inner.Close()
	outer, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(err)
	}
	defer outer.Close()
	_, _ = io.WriteString(outer, guest.TunnelOpen)
	go func() { _, _ = io.Copy(inner, outer) }()
	_, _ = io.Copy(outer, inner)
}
