package testkit

import (
	"context"
	"errors"
	"os"
	"strings"

	"agentenv/internal/daemon"
	"agentenv/internal/egress"
	"agentenv/internal/testkit/memnet"
	"agentenv/internal/volumestore"
)

// helpers are the real volume service and egress service, in this process. They end with each API service.
type helpers struct {
	volumes *volumestore.Store
	servers []*memnet.Server
}

func (h *Host) startHelpers(a *daemon.Adapters) *helpers {
	dir := h.Settings.Data(daemon.VolumesDir)
	h.Must(os.MkdirAll(dir, 0o700))
	store, err := volumestore.Open(dir)
	h.Must(err)
	a.Broker = &egress.Broker{Roots: h.publicCA().PEM()}
	files, broker := memnet.Serve(store.Handler()), memnet.Serve(a.Broker.Handler())
	service := memnet.Serve(egress.NewService(broker.Dial).Handler())
	a.Volumes, a.Broker.Dial = volumestore.NewClientOver(files.Dial), service.Dial
	a.CheckReachable = func(_ context.Context, host string) error {
		if strings.HasSuffix(host, ".internal") {
			return errors.New(host + " is an internal address")
		}
		return nil
	}
	return &helpers{store, []*memnet.Server{files, broker, service}}
}

func (h *helpers) cutOff() {
	for _, server := range h.servers {
		server.Close()
	}
}
