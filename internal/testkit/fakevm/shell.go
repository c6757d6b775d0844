package fakevm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/pace"
	"agentenv/snapshots"
	"agentenv/vmunit"
)

// shell runs the scripts of a fake guest. A script is commands between semicolons, and ends at the first that fails:
//
//	echo WORDS [>FILE | >>FILE]    cat FILE    sync    sleep SECONDS    exit STATUS    whoami    pwd
//	allocate MIB    busy (the agent misses the next freezes)    reboot (the VM ends)
//	halt (the kernel stops, and prints nothing)    poweroff (it stops, and says so)    console WORDS
//	pull IMAGE (prints its content, through the mirror)
//
// $NAME is expanded. A file of /dev/shm is only in memory, and any other reaches the disk at a sync.
type shell struct {
	vm        *vm
	env       map[string]string
	user, dir string
	out       strings.Builder
}

func (vm *vm) read(name string) (string, bool) {
	if content := vm.memory[name]; content != "" {
		return content, true
	}
	content, found := vm.disk[name]
	return content, found || name == "/dev/null"
}

func (vm *vm) write(name, content string) { vm.memory[name], vm.dirty[name] = content, true }

func (vm *vm) sync() {
	for name, content := range vm.memory {
		if content != "" && !strings.HasPrefix(name, "/dev/shm/") {
			vm.disk[name] = content
			vm.write(name, "")
		}
	}
}

func (vm *vm) startProcess(ctx context.Context, req *connect.Request[envd.StartRequest], stream *connect.ServerStream[envd.EventResponse]) error {
	process, thawed := req.Msg.Process, func() bool { return !vm.state.Frozen }
	if at := slices.Index(process.Args, "buildkit.sh"); at >= 0 {
		return vm.buildKit(ctx, process.Args[at+1:], stream)
	}
	script := process.Args[len(process.Args)-1]
	user, _, _ := (&http.Request{Header: req.Header()}).BasicAuth()
	sh := &shell{vm: vm, env: map[string]string{}}
	if !vm.when(ctx, thawed, func() { sh.begin(process, user, script) }) {
		return errors.New("the guest has stopped")
	}
	if err := stream.Send(&envd.EventResponse{Event: envd.Event{Start: &envd.Selector{PID: 2}}}); err != nil {
		return err
	}
	var status int
	for command := range strings.SplitSeq(script, ";") {
		words := strings.Fields(os.Expand(command, func(name string) string { return sh.env[name] }))
		switch {
		case len(words) == 0 || status != 0:
		case words[0] == "reboot":
			vm.kill(fmt.Errorf("%w: its guest rebooted", vmunit.ErrStopped))
		case words[0] == "pull":
			content, err := vm.pull(ctx, words[1])
			if sh.out.WriteString(content); err != nil {
				status = 1
			}
		case words[0] == "sleep":
			pace.Sleep(ctx, time.Duration(number(words))*time.Second)
		case !vm.when(ctx, thawed, func() { status = sh.execute(words) }):
			return errors.New("the guest has stopped")
		}
	}
	return errors.Join(
		stream.Send(&envd.EventResponse{Event: envd.Event{Data: &envd.Output{Stdout: []byte(sh.out.String())}}}),
		stream.Send(&envd.EventResponse{Event: envd.Event{End: &envd.End{ExitCode: status, Exited: true, Error: fmt.Sprint("exit status ", status)}}}))
}

func (sh *shell) begin(process envd.Command, user, script string) {
	state := &sh.vm.state
	for _, pair := range state.Root.Env {
		name, value, _ := strings.Cut(pair, "=")
		sh.env[name] = value
	}
	maps.Copy(sh.env, state.Env)
	maps.Copy(sh.env, process.Envs)
	sh.user, sh.dir = cmp.Or(user, state.Root.User, "user"), cmp.Or(process.Cwd, state.Root.WorkingDir, "/")
	state.Log = append(state.Log, guest.LogLine{Time: time.Now().UTC(), Message: "ran " + script})
}

// startInit runs an entrypoint's script to its end. systemd only leaves a file in memory.
func (vm *vm) startInit(m guest.Mount) {
	script := "echo booted >/dev/shm/systemd"
	switch {
	case m.Init == guest.InitEntrypoint && !m.BuildStep:
		script = m.Entrypoint.Args[0]
	case m.Init != guest.InitSystemd:
		return
	}
	sh := &shell{vm: vm, env: map[string]string{}}
	sh.begin(envd.Command{}, "", script)
	for command := range strings.SplitSeq(script, ";") {
		if sh.execute(strings.Fields(os.Expand(command, func(name string) string { return sh.env[name] }))) != 0 {
			vm.state.InitFailure = sh.out.String()
			return
		}
	}
}

// print writes to the console. Every line is reported as a halt, which the server must not believe.
func (vm *vm) print(text string) {
	vm.console = append(vm.console, snapshots.Line{Time: time.Now().UTC(), Text: text})
	vm.host.halts <- vm.name
}

func number(words []string) int {
	n, _ := strconv.Atoi(words[len(words)-1])
	return n
}

// execute returns the status of one command.
func (sh *shell) execute(words []string) int {
	switch vm := sh.vm; words[0] {
	case "echo":
		sh.echo(words[1:])
	case "cat":
		content, found := vm.read(words[1])
		if !found {
			return 1
		}
		sh.out.WriteString(content)
	case "sync":
		vm.sync()
	case "exit":
		return number(words)
	case "whoami":
		sh.echo([]string{sh.user})
	case "pwd":
		sh.echo([]string{sh.dir})
	case "allocate":
		vm.state.AllocatedMiB += int64(number(words))
	case "busy":
		vm.busy = true
	case "halt":
		vm.state.Halted = true
	case "poweroff":
		vm.state.Halted = true
		vm.print("reboot: Power down")
	case "console":
		vm.print(strings.Join(words[1:], " "))
	default:
		return 127
	}
	return 0
}

func (sh *shell) echo(words []string) {
	if len(words) == 0 || !strings.HasPrefix(words[len(words)-1], ">") {
		sh.out.WriteString(strings.Join(words, " ") + "\n")
		return
	}
	target, text := words[len(words)-1], strings.Join(words[:len(words)-1], " ")+"\n"
	name := strings.TrimLeft(target, ">")
	if strings.HasPrefix(target, ">>") {
		before, _ := sh.vm.read(name)
		text = before + text
	}
	sh.vm.write(name, text)
}
