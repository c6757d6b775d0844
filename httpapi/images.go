package httpapi

import (
	"errors"
	"io/fs"
	"net/http"
	"strconv"

	"agentenv/imagecache"
	"agentenv/internal/build"
	"agentenv/internal/guest"
	"agentenv/internal/service"
)

func wantInQuery(r *http.Request) (want service.Want, err error) {
	for name, field := range map[string]*int{"cpus": &want.VCPUs, "memory": &want.MemoryMiB, "disk": &want.DiskMiB} {
		if text := r.URL.Query().Get(name); text != "" {
			if *field, err = strconv.Atoi(text); err != nil {
				return want, badRequest("%s must be a whole number", name)
			}
		}
	}
	want.Init = r.URL.Query().Get("init")
	if err := guest.CheckInit(want.Init); err != nil {
		return want, badRequest("%v", err)
	}
	return want, nil
}

func (h adminRoutes) pullRemote(w http.ResponseWriter, r *http.Request, _ string) error {
	remote, err := readJSON[imagecache.Remote](w, r)
	if err != nil {
		return err
	}
	return h.pull(w, r, build.Source{Remote: &remote})
}

func (h adminRoutes) pullLocal(w http.ResponseWriter, r *http.Request, _ string) error {
	defer drain(r)
	return h.pull(w, r, build.Source{Stream: r.Body})
}

func (h adminRoutes) pull(w http.ResponseWriter, r *http.Request, source build.Source) error {
	want, err := wantInQuery(r)
	if err != nil {
		return err
	}
	name := r.URL.Query().Get("name")
	if name == "" && source.Remote != nil {
		return noContent(w, h.Templates.Prefetch(r.Context(), *source.Remote, want))
	}
	t, err := h.Templates.Pull(r.Context(), name, source, want)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, newestBuild(t).snapshot())
}

func (h adminRoutes) cacheUsage(w http.ResponseWriter, r *http.Request, _ string) error {
	usage, err := h.Templates.ImageCache.Usage(r.Context())
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, usage)
}

func (h adminRoutes) clearCache(w http.ResponseWriter, r *http.Request, _ string) error {
	return noContent(w, h.Templates.ClearCache(r.Context(), r.URL.Query().Get("indexes") == "true"))
}

func (h adminRoutes) pin(w http.ResponseWriter, r *http.Request, _ string) error {
	target, err := readJSON[imagecache.Remote](w, r)
	if err != nil {
		return err
	}
	pin, err := h.Templates.Pin(r.Context(), target)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, pin)
}

func (h adminRoutes) unpin(w http.ResponseWriter, r *http.Request, _ string) error {
	err := h.Templates.ImageCache.Unpin(r.Context(), r.URL.Query().Get("name"))
	if errors.Is(err, fs.ErrNotExist) {
		return refuse(http.StatusNotFound, "%v", err)
	}
	return noContent(w, err)
}
