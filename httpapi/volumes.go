package httpapi

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"strings"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/cluster"
	"agentenv/internal/guest"
	"agentenv/internal/sandbox"
	"agentenv/internal/service"
	"agentenv/internal/volumes"
	"agentenv/vmunit/network"
)

const contentPath = "/volumecontent/"

// volumeRoutes are the control routes on a team's volumes.
type volumeRoutes struct{ volumes *service.Volumes }

// Volume is a volume as the API tells of it.
type Volume struct {
	VolumeID string `json:"volumeID"`
	Name     string `json:"name"`
	// Token is missing in a list.
	Token string `json:"token,omitempty"`
	// These are our extensions. UsedBytes is missing while the volume's node does not answer.
	Team      string    `json:"team"`
	SizeMB    int       `json:"sizeMB"`
	UsedBytes *int64    `json:"usedBytes,omitempty"`
	Node      string    `json:"node,omitempty"`
	CreatedAt time.Time `json:"createdAt"`
}

func (h volumeRoutes) describe(ctx context.Context, list ...volumes.Volume) []Volume {
	usage := h.volumes.Usage(ctx, list...)
	return renderAll(list, func(v volumes.Volume) Volume {
		home, _ := h.volumes.Home(v)
		described := Volume{VolumeID: v.ID, Name: v.Name, Team: v.Team, SizeMB: v.SizeMiB, Node: home.Name, CreatedAt: v.CreatedAt}
		if used, known := usage[v.ID]; known {
			described.UsedBytes = &used
		}
		return described
	})
}

func (h volumeRoutes) answer(w http.ResponseWriter, r *http.Request, status int, v volumes.Volume) error {
	described := h.describe(r.Context(), v)[0]
	described.Token = v.Token(caller(r).KeyID)
	return writeJSON(w, status, described)
}

type newVolume struct {
	Name   string `json:"name"`
	SizeMB int    `json:"sizeMB"`
}

func (h volumeRoutes) create(w http.ResponseWriter, r *http.Request, _ string) error {
	req, err := readJSON[newVolume](w, r)
	if err != nil {
		return err
	}
	v, err := h.volumes.Create(r.Context(), caller(r).Team, req.Name, req.SizeMB)
	if err != nil {
		return err
	}
	noteCreated(r, v.ID)
	return h.answer(w, r, http.StatusCreated, v)
}

func (h volumeRoutes) list(w http.ResponseWriter, r *http.Request, _ string) error {
	return writeJSON(w, http.StatusOK, h.describe(r.Context(), h.volumes.Visible(caller(r))...))
}

func (h volumeRoutes) get(w http.ResponseWriter, r *http.Request, id string) error {
	v, err := h.volumes.Find(caller(r), id)
	if err != nil {
		return err
	}
	return h.answer(w, r, http.StatusOK, v)
}

func (h volumeRoutes) resize(w http.ResponseWriter, r *http.Request, id string) error {
	req, err := readStrictly[struct {
		SizeMB int `json:"sizeMB"`
	}](w, r)
	if err != nil {
		return err
	}
	if _, err := h.volumes.Find(caller(r), id); err != nil {
		return err
	}
	v, err := h.volumes.Resize(r.Context(), id, req.SizeMB)
	if err != nil {
		return err
	}
	return h.answer(w, r, http.StatusOK, v)
}

func (h volumeRoutes) delete(w http.ResponseWriter, r *http.Request, id string) error {
	if _, err := h.volumes.Find(caller(r), id); err != nil {
		return err
	}
	return noContent(w, h.volumes.Delete(r.Context(), id))
}

// volumeContent checks a request's token, and has the volume's home answer it.
func (a *API) volumeContent(w http.ResponseWriter, r *http.Request) error {
	if err := a.gateway.refresh(); err != nil {
		return err
	}
	id, kind, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, contentPath), "/")
	v, err := a.Volumes.Get(id)
	if err != nil {
		return a.throttle.fail(w, r, toError(err))
	}
	keyID, valid := v.CheckToken(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	who := auth.Root
	if keyID != "" {
		who, err = a.Teams.IdentifyByID(keyID)
	}
	if !valid || err != nil {
		return a.throttle.fail(w, r, refuse(http.StatusUnauthorized, "the volume's token is wrong, or the API key that it was given to is no longer valid"))
	}
	infoOf(r.Context()).who = who
	defer keepOpen(r.Context(), true)()
	if !a.throttle.underWay.enter("content "+v.Team, maxTeamUploads) {
		return refuse(http.StatusTooManyRequests, "the team has %d requests for the content of volumes under way already", maxTeamUploads)
	}
	defer a.throttle.underWay.leave("content " + v.Team)
	if r.Method != http.MethodGet && !who.Is(auth.Member) {
		return refuse(http.StatusForbidden, "this token was given to a key that is %s", who.Role)
	}
	if home, _ := a.Volumes.Home(v); home.Self {
		err := serveVolumeContent(w, r, a.VolumeFiles, id, kind)
		if _, deleted := a.Volumes.Get(id); err != nil { // a delete cuts off the transfers under way
			writeContentError(w, r, cmp.Or(deleted, err))
		}
		return nil
	}
	r.Body = io.NopCloser(deadlineReader{r.Body, http.NewResponseController(w)})
	return a.Cluster.Router.ToPeer(r.Context(), func() (cluster.Peer, error) { return a.Volumes.Home(v) }, service.Request{
		There: func(to cluster.Peer) error { return a.gateway.forward(w, r, to, nil) },
	})
}

// VolumeMount is a volume in a sandbox.
type VolumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

// UnmarshalJSON refuses other fields, since one such as readOnly would ask for a protection that we do not give.
func (m *VolumeMount) UnmarshalJSON(data []byte) error {
	type plain VolumeMount
	decoded, err := decodeStrictly[plain](data, "an entry of volumeMounts")
	*m = VolumeMount(decoded)
	return err
}

func checkMounts(mounts []VolumeMount) error {
	if len(mounts) > network.MaxVolumes {
		return badRequest("volumeMounts has %d entries, and the limit is %d", len(mounts), network.MaxVolumes)
	}
	for i, m := range mounts {
		if err := guest.CheckMountPath(m.Path); err != nil {
			return badRequest("volumeMounts: %v", err)
		}
		for _, other := range mounts[:i] {
			if strings.HasPrefix(m.Path+"/", other.Path+"/") || strings.HasPrefix(other.Path, m.Path+"/") {
				return badRequest("volumeMounts: %.200q and %.200q are the same path, or one is inside the other", other.Path, m.Path)
			}
		}
	}
	return nil
}

func findMounts(all *service.Volumes, team string, asked []VolumeMount) (mounts []sandbox.Mount, err error) {
	for _, m := range asked {
		v, err := all.Named(team, m.Name)
		if err != nil {
			return nil, badRequest("volumeMounts: %v", err)
		}
		if _, err := all.Home(v); err != nil {
			return nil, err
		}
		mounts = append(mounts, sandbox.Mount{ID: v.ID, Name: v.Name, Path: m.Path})
	}
	return mounts, nil
}
