package httpapi

import (
	"encoding/json"
	"net/http"

	"github.com/google/go-containerregistry/pkg/authn"

	"agentenv/internal/build"
	"agentenv/internal/imagemirror"
)

type mirrorRequest struct {
	// Images are the references for which the caller wants to know the mirror's.
	Images []string                    `json:"images"`
	Logins map[string]authn.AuthConfig `json:"logins"`
	Pull   bool                        `json:"pull"`
}

// Mirror says how Docker in a sandbox uses its mirror.
type Mirror struct {
	SourcePolicy json.RawMessage   `json:"sourcePolicy"`
	Images       map[string]string `json:"images"`
}

func (h sandboxRoutes) openMirror(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readJSON[mirrorRequest](w, r)
	if err != nil {
		return err
	}
	answer := Mirror{SourcePolicy: imagemirror.SourcePolicy(), Images: map[string]string{}}
	for _, reference := range req.Images {
		if answer.Images[reference], err = imagemirror.Reference(reference); err != nil {
			return err
		}
	}
	if err := h.Mirrors.Open(r.Context(), id, build.MirrorOptions{Logins: req.Logins, Refresh: req.Pull}); err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, answer)
}

func (h sandboxRoutes) closeMirror(w http.ResponseWriter, _ *http.Request, id string) error {
	h.Mirrors.Close(id)
	return noContent(w, nil)
}
