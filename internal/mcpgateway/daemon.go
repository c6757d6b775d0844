package mcpgateway

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// Serve runs the servers that Launch has planned, and answers for them until ctx ends.
func (g *Gateway) Serve(ctx context.Context) error {
	var p plan
	data, err := os.ReadFile(filepath.Join(g.configDir, planFile))
	if err == nil {
		err = json.Unmarshal(data, &p)
	}
	if err != nil {
		return err
	}
	token, err := g.token()
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", g.address)
	if err != nil {
		return err
	}
	// Without sessions, a client can go on after a pause, after a restart of the daemon, and with a fork.
	// The price is that the gateway cannot tell it of a list that has changed.
	front := mcp.NewServer(&mcp.Implementation{Name: Name, Version: g.version}, &mcp.ServerOptions{Capabilities: &mcp.ServerCapabilities{
		Tools: &mcp.ToolCapabilities{}, Prompts: &mcp.PromptCapabilities{}, Resources: &mcp.ResourceCapabilities{},
	}})
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var all servers
	offer := offerThrough(front)
	for _, spec := range p.Servers {
		s := newServer(newRunner(spec, g.workDir, p.Env, g.log), g.version, offer)
		all = append(all, s)
		running.Go(func() { s.keepRunning(ctx) })
	}
	front.AddReceivingMiddleware(all.awaitFirstStart)

	routes := http.NewServeMux()
	routes.Handle("/mcp", mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return front }, &mcp.StreamableHTTPOptions{
		Stateless: true, PropagateRequestCancellation: true, MaxRequestBodyBytes: maxMessageBytes,
		// The proxy's requests have the sandbox's public name, and the token is what keeps web pages out.
		DisableLocalhostProtection: true,
	}))
	routes.HandleFunc("GET "+statusPath, all.serveStatus)
	web := &http.Server{Handler: requireToken(token, routes), ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { web.Close() })
	if err := web.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func requireToken(token string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") || subtle.ConstantTimeCompare([]byte(given), []byte(token)) != 1 {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "the header Authorization must be Bearer and the sandbox's MCP token", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

type servers []*server

func (all servers) serveStatus(w http.ResponseWriter, _ *http.Request) {
	statuses := []serverStatus{}
	for _, s := range all {
		statuses = append(statuses, s.currentStatus())
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(statuses) // the client may have left
}

// awaitFirstStart holds requests back while a server is still being installed, and fails the lists while one has never run.
// A client would otherwise get part of the tools, under names that may yet change, and never learn why.
func (all servers) awaitFirstStart(next mcp.MethodHandler) mcp.MethodHandler {
	return func(ctx context.Context, method string, request mcp.Request) (mcp.Result, error) {
		if kind, _, _ := strings.Cut(method, "/"); kind != "tools" && kind != "prompts" && kind != "resources" {
			return next(ctx, method, request)
		}
		for _, s := range all {
			select {
			case <-s.tried:
			case <-ctx.Done():
				return nil, ctx.Err()
			}
			if err := s.currentStatus().startError(); err != nil && strings.HasSuffix(method, "/list") {
				return nil, internalError(err)
			}
		}
		return next(ctx, method, request)
	}
}
