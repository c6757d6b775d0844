package mcpserver

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"agentenv/httpapi"
)

const (
	maxFork = 16
	// abandonedAfter is how long a sandbox stays paused, in case its server was killed before it could clean up.
	abandonedAfter = 7 * 24 * time.Hour
)

// sandboxTools make, list and kill sandboxes.
type sandboxTools struct{ *server }

func (t sandboxTools) register(box *toolbox) {
	add(box, tool{
		name: "create_sandbox", title: "Create a sandbox", effect: adds, rules: rules{"cpus": atLeast(1), "memory_mib": atLeast(1)},
		description: "Start a Linux microVM from a template, an image or a checkpoint, and return its ID.",
	}, t.create)
	add(box, tool{
		name: "fork", title: "Fork a sandbox", effect: adds, rules: rules{"count": between(1, maxFork, 1)},
		description: "Start copies of a sandbox as it is now, with its files, memory and running processes. Each then goes its own way.",
	}, t.fork)
	add(box, tool{
		name: "kill_sandbox", title: "Kill a sandbox", effect: replaces,
		description: "End a sandbox and delete its files. Its checkpoints and forks remain.",
	}, t.kill)
	add(box, tool{
		name: "list_sandboxes", title: "List sandboxes", effect: reads, rules: pagingRules,
		description: "List the sandboxes that you can use, the newest first. A paused one resumes when you use it, and a lost one needs a rollback.",
	}, t.list)
	add(box, tool{
		name: "list_templates", title: "List templates", effect: reads, rules: pagingRules,
		description: "List the templates that create_sandbox can start from.",
	}, t.templates)
}

type createArguments struct {
	Template  string            `json:"template,omitempty" jsonschema:"a template's name, a checkpoint's ID, or an image such as docker.io/library/python:3.13; leave it out for the default"`
	Env       map[string]string `json:"env,omitempty" jsonschema:"variables for every command"`
	CPUs      *int              `json:"cpus,omitempty" jsonschema:"by default the template's"`
	MemoryMiB *int              `json:"memory_mib,omitempty" jsonschema:"by default the template's"`
	Offline   bool              `json:"offline,omitempty" jsonschema:"cut it off from the internet"`
}

type created struct {
	SandboxID string `json:"sandbox_id"`
	CPUs      int    `json:"cpus"`
	MemoryMiB int    `json:"memory_mib"`
}

func (t sandboxTools) create(ctx context.Context, in createArguments) (created, error) {
	request := map[string]any{
		"templateID": cmp.Or(in.Template, t.Template), "envVars": in.Env, "cpuCount": in.CPUs, "memoryMB": in.MemoryMiB, "allow_internet_access": !in.Offline,
		"metadata": t.scope.label(), "timeout": seconds(t.Idle), "autoPause": true,
	}
	if t.Keep == "" {
		request["pausedRetentionSeconds"] = seconds(abandonedAfter)
	}
	var s httpapi.Connection
	err := t.api.do(ctx, http.MethodPost, "/v2/sandboxes", request, &s)
	return created{s.SandboxID, s.CPUCount, s.MemoryMB}, adviseOn(err, http.StatusNotFound, "Call list_templates or list_checkpoints for what you can start from.")
}

type forkArguments struct {
	target
	Count int `json:"count,omitempty" jsonschema:"how many copies"`
}

type forked struct {
	SandboxIDs []string `json:"sandbox_ids"`
	Note       string   `json:"note,omitempty"`
}

func (t sandboxTools) fork(ctx context.Context, in forkArguments) (out forked, err error) {
	source, err := t.scope.findLive(ctx, in.SandboxID)
	if err != nil {
		return out, err
	}
	var children []httpapi.Forked
	request := map[string]any{"count": in.Count, "timeout": seconds(t.Idle), "metadata": t.scope.label(), "allowPaused": true}
	if err := t.api.do(ctx, http.MethodPost, sandboxPath(in.SandboxID, "/fork"), request, &children); err != nil {
		return out, err
	}
	for _, child := range children {
		if child.Error != nil {
			err = child.Error
		} else {
			out.SandboxIDs = append(out.SandboxIDs, child.Sandbox.SandboxID)
		}
	}
	if out.SandboxIDs == nil {
		return out, err
	}
	var notes []string
	if err != nil {
		notes = append(notes, fmt.Sprintf("Only %d of %d started: %s", len(out.SandboxIDs), in.Count, explain(err)))
	}
	if !source.pausesWhenIdle() {
		notes = append(notes, fmt.Sprintf("Like their source, they are killed and not paused, once idle for %s. Call checkpoint to keep their state.", t.Idle))
	}
	out.Note = strings.Join(notes, "\n")
	return out, nil
}

type killed struct {
	Killed string `json:"killed"`
}

func (t sandboxTools) kill(ctx context.Context, in target) (killed, error) {
	_, err := t.scope.find(ctx, in.SandboxID)
	if err == nil {
		err = t.api.kill(ctx, in.SandboxID)
	}
	if statusOf(err) == http.StatusNotFound { // it had ended already
		err = nil
	}
	return killed{in.SandboxID}, err
}

type listedSandbox struct {
	SandboxID string    `json:"sandbox_id"`
	State     string    `json:"state"`
	Template  string    `json:"template"`
	StartedAt time.Time `json:"started_at"`
	ForkOf    string    `json:"fork_of,omitempty"`
	Reason    string    `json:"lost_because,omitempty"`
	// Foreign can be set only with Options.All.
	Foreign bool `json:"made_by_others,omitempty"`
}

func (t sandboxTools) list(ctx context.Context, in paging) (page[listedSandbox], error) {
	all, err := t.scope.sandboxes(ctx)
	return pageOf(all, in, t.MaxOutput, func(s httpapi.Listed) listedSandbox {
		return listedSandbox{
			s.SandboxID, string(s.State), cmp.Or(s.Alias, s.TemplateID), s.StartedAt.Truncate(time.Second), s.ParentID, clip(s.Reason, maxMessage), !t.scope.owns(s.Metadata),
		}
	}), err
}

type listedTemplate struct {
	Template  string `json:"template"`
	CPUs      int    `json:"cpus"`
	MemoryMiB int    `json:"memory_mib"`
}

func (t sandboxTools) templates(ctx context.Context, in paging) (page[listedTemplate], error) {
	all, err := list[httpapi.Template](ctx, t.api, "/v2/templates", url.Values{})
	return pageOf(all, in, t.MaxOutput, func(template httpapi.Template) listedTemplate {
		return listedTemplate{append(template.Aliases, template.TemplateID)[0], template.CPUCount, template.MemoryMB}
	}), err
}
