package egress

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"

	"agentenv/internal/ids"
	"agentenv/internal/localrpc"
	"agentenv/internal/pipe"
)

// Version 1 of the calls. The first is the egress service's, and the others are the broker's, which take a ticket.
const (
	callOpen    = "/v1/open"
	callHeaders = "/v1/headers"
	callDial    = "/v1/dial"
)

// opening starts a flow in the egress service.
type opening struct {
	// Ticket is good for this flow's headers and upstream, until it ends.
	Ticket  string `json:"ticket"`
	Sandbox string `json:"sandbox"`
	Name    string `json:"name"`
	// Certificate is for the name, and has its key. Roots are trusted for the upstream beside the system's. Both are PEM.
	Certificate []byte `json:"certificate"`
	Roots       string `json:"roots,omitempty"`
}

// Flow is a guest's connection to a name that has a rule.
type Flow struct {
	Sandbox, Name string
	Certificate   []byte
	Guest         net.Conn
	// Hello is what has been read from Guest already.
	Hello []byte
	// Dial connects to the upstream.
	Dial func(context.Context) (net.Conn, error)
	// Headers returns those for one request.
	Headers func() (map[string]string, error)
}

// Broker is the API service's side. It hands connections to the egress service, and answers its questions about them.
type Broker struct {
	// Dial connects to the egress service.
	Dial func(context.Context) (net.Conn, error)
	// Roots is PEM, with the CAs that upstreams may have beside the system's.
	Roots string

	flows sync.Map // ticket to openFlow
}

type openFlow struct {
	Flow
	life context.Context
}

// Carry returns when the flow has ended.
func (b *Broker) Carry(ctx context.Context, f Flow) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ticket := ids.Hex(20)
	b.flows.Store(ticket, openFlow{f, ctx})
	defer b.flows.Delete(ticket)
	service, err := b.Dial(ctx)
	if err == nil {
		err = pipe.Upgrade(ctx, service, callOpen, nil, opening{ticket, f.Sandbox, f.Name, f.Certificate, b.Roots})
	}
	if err != nil {
		slog.Debug("the egress service does not take a connection", "sandbox_id", f.Sandbox, "error", err)
		pipe.Abort(f.Guest)
		return
	}
	_, _ = service.Write(f.Hello) // after a failure, the rest fails too
	pipe.Join(ctx, f.Guest, service)
}

func (b *Broker) find(ticket string) (openFlow, error) {
	if f, found := b.flows.Load(ticket); found {
		return f.(openFlow), nil
	}
	return openFlow{}, errors.New("the connection has ended")
}

// Handler answers the egress service. Whoever has no ticket learns nothing from it.
func (b *Broker) Handler() http.Handler {
	mux := http.NewServeMux()
	localrpc.Query(mux, callHeaders, func(ticket string) (map[string]string, error) {
		f, err := b.find(ticket)
		if err != nil {
			return nil, err
		}
		return f.Headers()
	})
	mux.Handle("POST "+callDial, pipe.Serve(func(ctx context.Context, ticket string) (func(net.Conn), error) {
		f, err := b.find(ticket)
		if err != nil {
			return nil, err
		}
		upstream, err := f.Dial(ctx)
		return func(service net.Conn) { pipe.Join(f.life, service, upstream) }, err
	}))
	return http.MaxBytesHandler(mux, 1<<10)
}
