package agent

import (
	"context"
	"fmt"
	"net/http"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
)

func (a *agent) serveProcesses(mux *http.ServeMux) {
	streaming(mux, envd.ProcessStart, func(ctx context.Context, h http.Header, req *envd.StartRequest, send func(*envd.EventResponse) error) error {
		acct, err := a.account(rpcUser(h))
		if err != nil {
			return err
		}
		p, l, err := a.processes.start(ctx, launch{StartRequest: req, account: acct, env: a.environment(acct, req.Process.Envs), recordID: h.Get(guest.CommandHeader)})
		if err != nil {
			return err
		}
		return streamEvents(ctx, p, l, keepaliveInterval(h), send)
	})
	streaming(mux, envd.ProcessConnect, func(ctx context.Context, h http.Header, req *envd.ProcessRequest, send func(*envd.EventResponse) error) error {
		p, err := a.process(req.Process, true)
		if err != nil {
			return err
		}
		return streamEvents(ctx, p, p.listen(), keepaliveInterval(h), send)
	})
	unary(mux, envd.ProcessList, func(context.Context, http.Header, *envd.Empty) (envd.ListResponse, error) {
		return envd.ListResponse{Processes: a.processes.running()}, nil
	})

	onProcess := func(procedure string, fn func(context.Context, *process, *envd.ProcessRequest) error) {
		unary(mux, procedure, func(ctx context.Context, _ http.Header, req *envd.ProcessRequest) (envd.Empty, error) {
			p, err := a.process(req.Process, false)
			if err != nil {
				return envd.Empty{}, err
			}
			return envd.Empty{}, fn(ctx, p, req)
		})
	}
	onProcess(envd.ProcessSendInput, func(ctx context.Context, p *process, req *envd.ProcessRequest) error {
		return p.write(ctx, req.Input)
	})
	onProcess(envd.ProcessSendSignal, func(ctx context.Context, p *process, req *envd.ProcessRequest) error {
		if req.Signal <= 0 {
			return invalid("a signal is required")
		}
		return p.signal(ctx, syscall.Signal(req.Signal))
	})
	onProcess(envd.ProcessUpdate, func(_ context.Context, p *process, req *envd.ProcessRequest) error {
		if req.PTY == nil {
			return nil
		}
		return p.resize(req.PTY)
	})
	onProcess(envd.ProcessCloseStdin, func(_ context.Context, p *process, _ *envd.ProcessRequest) error {
		if p.terminal != nil {
			return invalid("a terminal's input cannot be closed; send Ctrl+D instead")
		}
		closeAll(p.stdin)
		return nil
	})
	mux.Handle(envd.ProcessStreamInput, connect.NewClientStreamHandler(envd.ProcessStreamInput, a.streamInput, envd.HandlerOptions()))
}

func (a *agent) process(sel envd.Selector, orEnded bool) (*process, error) {
	if p := a.processes.find(sel, orEnded); p != nil {
		return p, nil
	}
	if sel.Tag != "" {
		return nil, connect.NewError(connect.CodeNotFound, fmt.Errorf("process with tag %s not found", sel.Tag))
	}
	return nil, connect.NewError(connect.CodeNotFound, fmt.Errorf("process with pid %d not found", sel.PID))
}

// streamEvents streams a process's events to one client. The process outlives the stream.
func streamEvents(ctx context.Context, p *process, l *listener, keepalive time.Duration, send func(*envd.EventResponse) error) error {
	defer p.leave(l)
	silence := time.NewTimer(keepalive)
	defer silence.Stop()
	event := envd.Event{Start: &envd.Selector{PID: p.info.PID}}
	for {
		if err := send(&envd.EventResponse{Event: event}); err != nil {
			return err
		}
		if event.End != nil {
			p.reported.Store(true)
			return nil
		}
		if len(l.missed) > 0 {
			event, l.missed = envd.Event{Data: &l.missed[0]}, l.missed[1:]
			continue
		}
		silence.Reset(keepalive)
		select {
		case output := <-l.output:
			event = envd.Event{Data: &output}
		case <-p.ended:
			event = envd.Event{End: &p.end}
		case <-silence.C:
			event = envd.Event{Keepalive: &envd.Empty{}}
		case <-ctx.Done():
		}
		// The deadline also kills the command. The client should hear of the timeout, not of the kill.
		if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
			return context.DeadlineExceeded
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

func (a *agent) streamInput(ctx context.Context, stream *connect.ClientStream[envd.StreamInputRequest]) (*connect.Response[envd.Empty], error) {
	var p *process
	for stream.Receive() {
		var err error
		switch msg := stream.Msg(); {
		case msg.Start != nil:
			p, err = a.process(msg.Start.Process, false)
		case msg.Data != nil && p == nil:
			err = invalid("the stream must begin by naming a process")
		case msg.Data != nil:
			err = p.write(ctx, msg.Data.Input)
		}
		if err != nil {
			return nil, classify(err)
		}
	}
	if err := stream.Err(); err != nil {
		return nil, classify(err)
	}
	return connect.NewResponse(&envd.Empty{}), nil
}
