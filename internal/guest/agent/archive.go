package agent

import (
	"net/http"
	"path/filepath"
	"strconv"

	"agentenv/internal/guest/envd"
	"agentenv/internal/tarcopy"
)

func (a *agent) sendArchive(w http.ResponseWriter, r *http.Request) error {
	acct, err := a.account(r.URL.Query().Get("username"))
	if err != nil {
		return err
	}
	path := acct.resolve(r.URL.Query().Get("path"))
	size, err := tarcopy.Size(path)
	if err != nil {
		return err
	}
	w.Header().Set(envd.ArchiveSizeHeader, strconv.FormatInt(size, 10))
	if tarcopy.Pack(w, path) != nil {
		panic(http.ErrAbortHandler) // a clean end would pass for the whole copy
	}
	return nil
}

func (a *agent) receiveArchive(w http.ResponseWriter, r *http.Request) error {
	defer drainBody(r)
	query := r.URL.Query()
	acct, err := a.account(query.Get("username"))
	if err != nil {
		return err
	}
	path := acct.resolve(query.Get("path"))
	parent := filepath.Dir(path)
	if envd.NamesFolder(query.Get("path")) {
		parent = path
	}
	if err := acct.mkdirAll(parent); err != nil {
		return err
	}
	if err := (tarcopy.Target{Path: path, Name: query.Get("name"), UID: acct.uid, GID: acct.gid}).Unpack(r.Body); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}
