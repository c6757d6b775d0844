package agent

import (
	"encoding/json"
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
	if err != nil {
		return err
	}
	if p.Dir != "" {
		if err := acct.mkdirAll(p.Dir); err != nil {
			return err
		}
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, guest.Prepared{Home: acct.home, FreeBytes: disk.Bavail * uint64(disk.Bsize)})
	return nil
}

func (a *agent) copyIn(w http.ResponseWriter, r *http.Request) error {
	defer drainBody(r)
	var spec guest.Copy
	if err := json.Unmarshal([]byte(r.URL.Query().Get("spec")), &spec); err != nil {
		return err
	}
	owner, err := a.account(spec.Owner)
	if err != nil {
		return err
	}
	if err := copystep.Unpack(r.Body, spec, owner.uid, owner.gid); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}
