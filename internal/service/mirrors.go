package service

import (
	"context"
	"log/slog"
	"sync"

	"agentenv/internal/build"
	"agentenv/internal/imagemirror"
	"agentenv/internal/sandbox"
)

// Mirrors gives sandboxes that run Docker the mirror that builders have.
type Mirrors struct {
	Registry *sandbox.Registry
	Mirrors  *build.Mirrors

	bySandbox sync.Map // of *imagemirror.Mirror
}

// Open serves a new mirror in a running sandbox, until Close or until its VM or this process ends. A fork does not get it.
func (ms *Mirrors) Open(ctx context.Context, id string, o build.MirrorOptions) error {
	record, err := ms.Registry.Get(id)
	if err != nil {
		return err
	}
	listener, err := ms.Registry.Listen(ctx, id, imagemirror.Port)
	if err != nil {
		return err
	}
	o.Team = record.Team
	mirror := ms.Mirrors.Serve(listener, o, func(err error) {
		slog.Info("a sandbox's mirror could not serve an image", "sandbox_id", id, "error", err)
	})
	if old, had := ms.bySandbox.Swap(id, mirror); had {
		old.(*imagemirror.Mirror).Close()
	}
	go func() {
		<-mirror.Done()
		ms.bySandbox.CompareAndDelete(id, mirror)
	}()
	return nil
}

// Close ends a sandbox's mirror, if it has one.
func (ms *Mirrors) Close(id string) {
	if mirror, had := ms.bySandbox.LoadAndDelete(id); had {
		mirror.(*imagemirror.Mirror).Close()
	}
}
