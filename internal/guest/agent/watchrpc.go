package agent

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"

	"agentenv/internal/guest/envd"
)

// maxPending bounds the events that wait for a poll. The kernel queues more behind them.
const maxPending = 16384

// polledWatch gathers a watch's events between its client's polls.
type polledWatch struct {
	watch   *watch
	stop    context.CancelFunc
	pending chan envd.FileEvent // closed when the watch has ended

	polling sync.Mutex
	marked  bool // a mark is on its way, perhaps from a poll that was full before it came
}

type polledWatches struct {
	start func(context.Context, envd.PathRequest) (*watch, error)

	mu   sync.Mutex
	byID map[string]*polledWatch
}

func (a *agent) serveWatches(mux *http.ServeMux) {
	streaming(mux, envd.FilesystemWatchDir, a.streamWatch)
	polled := &polledWatches{start: a.startWatch, byID: map[string]*polledWatch{}}
	onPath(a, mux, envd.FilesystemCreateWatcher, polled.create)
	unary(mux, envd.FilesystemWatcherEvents, polled.poll)
	unary(mux, envd.FilesystemRemoveWatcher, func(_ context.Context, _ http.Header, req *envd.Watcher) (envd.Empty, error) {
		p, err := polled.find(req.ID, true)
		if err == nil {
			p.stop()
		}
		return envd.Empty{}, err
	})
}

func (a *agent) streamWatch(ctx context.Context, h http.Header, req *envd.PathRequest, send func(*envd.WatchResponse) error) error {
	acct, err := a.account(rpcUser(h))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	req.Path = acct.resolve(req.Path)
	w, err := a.startWatch(ctx, *req)
	if err != nil {
		return err
	}
	message := envd.WatchResponse{Start: &envd.Empty{}}
	for {
		if err := send(&message); err != nil {
			return err
		}
		select {
		case event, open := <-w.events:
			if !open {
				return w.err
			}
			message = envd.WatchResponse{Filesystem: &event}
		case <-time.After(keepaliveInterval(h)):
			message = envd.WatchResponse{Keepalive: &envd.Empty{}}
		}
	}
}

func (all *polledWatches) create(_ context.Context, _ account, req *envd.PathRequest) (envd.Watcher, error) {
	ctx, stop := context.WithCancel(context.Background())
	w, err := all.start(ctx, *req)
	if err != nil {
		stop()
		return envd.Watcher{}, err
	}
	id := rand.Text()
	p := &polledWatch{watch: w, stop: stop, pending: make(chan envd.FileEvent, maxPending)}
	go func() {
		defer close(p.pending)
		for event := range w.events {
			select {
			case p.pending <- event:
			case <-ctx.Done():
			}
		}
	}()
	all.mu.Lock()
	defer all.mu.Unlock()
	all.byID[id] = p
	return envd.Watcher{ID: id}, nil
}

func (all *polledWatches) find(id string, remove bool) (*polledWatch, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	p := all.byID[id]
	if p == nil {
		return nil, connect.NewError(connect.CodeNotFound, fmt.Errorf("watcher with id %s not found", id))
	}
	if remove {
		delete(all.byID, id)
	}
	return p, nil
}

// poll returns the events of all changes that were made before it. It reports a watch's failure only after the events that came before that.
func (all *polledWatches) poll(_ context.Context, _ http.Header, req *envd.Watcher) (envd.WatcherEvents, error) {
	out := envd.WatcherEvents{Events: []envd.FileEvent{}}
	p, err := all.find(req.ID, false)
	if err != nil {
		return out, err
	}
	p.polling.Lock()
	defer p.polling.Unlock()
	for ownMark := false; len(out.Events) < maxPending; {
		if !p.marked && ownMark {
			break
		}
		if !p.marked {
			_ = p.watch.mark() // fails only once the watch has ended, and then pending gets closed
			p.marked, ownMark = true, true
		}
		switch event, open := <-p.pending; {
		case !open && len(out.Events) == 0:
			return out, p.watch.err
		case !open:
			return out, nil
		case event.Type == "":
			p.marked = false
		default:
			out.Events = append(out.Events, event)
		}
	}
	return out, nil
}
