package httpapi

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"path"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"agentenv/internal/diff"
	"agentenv/internal/guest/overlay"
	"agentenv/internal/service"
)

const (
	// diffLimit bounds a diff, which a guest could otherwise keep going for ever.
	diffLimit = 10 * time.Minute
	// maxTeamReadings bounds a team's histories, diffs and copies under way, each of which can take much of the server's memory.
	maxTeamReadings = 16
)

// FileChange is one difference between two trees of files.
type FileChange struct {
	Change diff.Kind `json:"change"`
	Path   string    `json:"path"`
	// What has some of type, content, target, mode and owner.
	What []string `json:"what,omitempty"`
	// Old is missing for an added file, and New for a deleted one.
	Old *FileState `json:"old,omitempty"`
	New *FileState `json:"new,omitempty"`
	// Patch is in git's form. NoPatch says why there is none, where the content differs.
	Patch   string `json:"patch,omitempty"`
	NoPatch string `json:"noPatch,omitempty"`
}

// FileState is one side of a change.
type FileState struct {
	Path string `json:"path"`
	// PathBytes is set if the path is not UTF-8.
	PathBytes []byte `json:"pathBytes,omitempty"`
	Type      string `json:"type"`
	// Mode is in octal.
	Mode   string `json:"mode"`
	UID    uint32 `json:"uid"`
	GID    uint32 `json:"gid"`
	Size   int64  `json:"size,omitempty"`
	Target string `json:"target,omitempty"`
}

var fileTypes = map[uint32]string{
	unix.S_IFREG: "file", unix.S_IFDIR: "directory", unix.S_IFLNK: "symlink", unix.S_IFIFO: "pipe", unix.S_IFSOCK: "socket", unix.S_IFCHR: "device", unix.S_IFBLK: "device",
}

func fileState(f *overlay.File) *FileState {
	if f == nil {
		return nil
	}
	s := &FileState{
		Path: string(f.Path), Type: cmp.Or(fileTypes[f.Type()], "unknown"), Mode: fmt.Sprintf("%04o", f.Mode&0o7777), UID: f.UID, GID: f.GID, Size: f.Size, Target: string(f.Target),
	}
	if !utf8.Valid(f.Path) {
		s.PathBytes = f.Path
	}
	return s
}

// reading counts a request among its team's that read much.
func (a *API) reading(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		release, err := a.throttle.readings.Enter(r.Context(), caller(r).Team, maxTeamReadings)
		if err != nil {
			return err
		}
		defer release()
		return next(w, r, name)
	}
}

func (h sandboxRoutes) diff(w http.ResponseWriter, r *http.Request, id string) error {
	o := service.DiffOptions{Against: r.URL.Query().Get("against"), Under: path.Clean(cmp.Or(r.URL.Query().Get("path"), "/"))}
	if !path.IsAbs(o.Under) {
		return badRequest("path must be absolute, not %.200q", o.Under)
	}
	var err error
	if o.Patch, err = flag(r, "patch", false); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), diffLimit)
	defer cancel()
	changes, patches, err := h.Inspector.Diff(ctx, caller(r), id, o)
	if err != nil {
		return err
	}
	described := renderAll(changes, func(c diff.Change) FileChange {
		return FileChange{Change: c.Kind, Path: string(c.Path()), What: c.What, Old: fileState(c.Old), New: fileState(c.New)}
	})
	for i, patch := range patches {
		described[i].Patch, described[i].NoPatch = patch.Text, patch.Missing
	}
	return writeJSON(w, http.StatusOK, described)
}
