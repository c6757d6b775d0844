package httpapi

import (
	"errors"
	"io/fs"
	"net/http"
	"strconv"

	"agentenv/imagecache"
	"agentenv/internal/templates"
)

func sizeInQuery(r *http.Request) (size templates.Size, err error) {
	for name, field := range map[string]*int{"cpus": &size.VCPUs, "memory": &size.MemoryMiB, "disk": &size.DiskMiB} {
		if text := r.URL.Query().Get(name); text != "" {
			if *field, err = strconv.Atoi(text); err != nil {
				return size, badRequest("%s must be a whole number", name)
			}
		}
	}
	return size, nil
}

func (a *API) pullRemote(w http.ResponseWriter, r *http.Request, _ string) error {
	remote, err := readJSON[imagecache.Remote](w, r)
	if err != nil {
		return err
	}
	return a.pull(w, r, templates.Source{Remote: &remote})
}

func (a *API) pullLocal(w http.ResponseWriter, r *http.Request, _ string) error {
	defer drain(r)
	return a.pull(w, r, templates.Source{Stream: r.Body})
}

func (a *API) pull(w http.ResponseWriter, r *http.Request, source templates.Source) error {
	size, err := sizeInQuery(r)
	if err != nil {
		return err
	}
	name := r.URL.Query().Get("name")
	if name == "" && source.Remote != nil {
		return noContent(w, a.Templates.Prefetch(r.Context(), *source.Remote, size))
	}
	t, err := a.Templates.Pull(r.Context(), name, source, size)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, newestBuild(t).snapshot())
}

func (a *API) cacheUsage(w http.ResponseWriter, r *http.Request, _ string) error {
	usage, err := a.Launcher.Images.Usage(r.Context())
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, usage)
}

func (a *API) clearCache(w http.ResponseWriter, r *http.Request, _ string) error {
	if err := a.Templates.DropAutomatic(r.Context()); err != nil {
		return err
	}
	return noContent(w, a.Launcher.Images.Clear(r.Context(), r.URL.Query().Get("indexes") == "true"))
}

func (a *API) pin(w http.ResponseWriter, r *http.Request, _ string) error {
	target, err := readJSON[imagecache.Remote](w, r)
	if err != nil {
		return err
	}
	pin, err := a.Templates.Pin(r.Context(), target)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, pin)
}

func (a *API) unpin(w http.ResponseWriter, r *http.Request, _ string) error {
	err := a.Launcher.Images.Unpin(r.Context(), r.URL.Query().Get("name"))
	if errors.Is(err, fs.ErrNotExist) {
		return refuse(http.StatusNotFound, "%v", err)
	}
	return noContent(w, err)
}
