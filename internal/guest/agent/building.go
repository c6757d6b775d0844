package agent

import (
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/copystep"
)

var newAccountName = regexp.MustCompile(`^[a-zA-Z_][\w.-]{0,31}$`)

func (a *agent) prepare(w http.ResponseWriter, r *http.Request) error {
	var p guest.Prepare
	if err := json.NewDecoder(r.Body).Decode(&p); err != nil {
		return err
	}
	if name, _, _ := strings.Cut(p.User, ":"); newAccountName.MatchString(name) {
		if err := ensureAccount(name); err != nil {
			return err
		}
	}
	acct, err := a.account(p.User)
	if err == nil && p.Dir != "" {
		err = acct.mkdirAll(p.Dir)
	}
	var disk unix.Statfs_t
	if err == nil {
		err = unix.Statfs("/", &disk)
	}
	if err == nil {
		writeJSON(w, http.StatusOK, guest.Prepared{Home: acct.home, FreeBytes: disk.Bavail * uint64(disk.Bsize)})
	}
	return err
}

func (a *agent) copyIn(w http.ResponseWriter, r *http.Request) error {
	// A host that is still sending would see a reset instead of the reason.
	defer func() { _, _ = io.Copy(io.Discard, r.Body) }()
	var spec guest.Copy
	if err := json.Unmarshal([]byte(r.URL.Query().Get("spec")), &spec); err != nil {
		return err
	}
	owner, err := a.account(spec.Owner)
	if err == nil {
		err = copystep.Unpack(r.Body, spec, owner.uid, owner.gid)
	}
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}
