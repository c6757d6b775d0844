package httpapi

import (
	"cmp"
	"encoding/json"
	"net/http"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
)

// teamRoutes are the routes on teams and their keys.
type teamRoutes struct{ *Config }

// Team is a team with what it uses.
type Team struct {
	auth.Team
	Running   admission.Load `json:"running"`
	StoredMiB int64          `json:"storedMiB"`
	VolumeMiB int            `json:"volumeMiB"`
}

// readStrictly refuses unknown fields, since a mistyped limit or expiry would be no limit.
func readStrictly[T any](w http.ResponseWriter, r *http.Request) (body T, err error) {
	raw, err := readJSON[json.RawMessage](w, r)
	if err != nil {
		return body, err
	}
	return decodeStrictly[T](raw, "the body")
}

func (h teamRoutes) listTeams(w http.ResponseWriter, r *http.Request, _ string) error {
	teams, who := []Team{}, caller(r)
	for _, t := range h.Teams.List() {
		if t.Name == who.Team || who.Operator() {
			stored, err := h.Meter.Stored(r.Context(), t.Name)
			if err != nil {
				return err
			}
			teams = append(teams, Team{t, h.Directory.Load(t.Name), stored >> 20, h.Volumes.SizeMiB(t.Name)})
		}
	}
	return writeJSON(w, http.StatusOK, teams)
}

func (h teamRoutes) createTeam(w http.ResponseWriter, r *http.Request, _ string) error {
	team, err := readStrictly[auth.Team](w, r)
	if err == nil {
		team, err = h.TeamService.Create(team.Name, team.Quota)
	}
	if err != nil {
		return err
	}
	noteCreated(r, team.Name)
	return writeJSON(w, http.StatusCreated, team)
}

func (h teamRoutes) deleteTeam(w http.ResponseWriter, r *http.Request, name string) error {
	return noContent(w, h.TeamService.Delete(r.Context(), name))
}

func (h teamRoutes) setQuota(w http.ResponseWriter, r *http.Request, name string) error {
	quota, err := readStrictly[auth.Quota](w, r)
	if err == nil {
		_, err = h.Teams.SetQuota(name, quota)
	}
	return noContent(w, err)
}

// managedTeam returns the team whose keys a request is about, by default the caller's.
func (h teamRoutes) managedTeam(r *http.Request, team string) (string, error) {
	who := caller(r)
	team = cmp.Or(team, who.Team)
	if team != who.Team && !who.Operator() {
		return "", auth.NoTeam(team)
	}
	_, err := h.Teams.Get(team)
	return team, err
}

func (h teamRoutes) listKeys(w http.ResponseWriter, r *http.Request, _ string) error {
	team, err := h.managedTeam(r, r.URL.Query().Get("team"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, h.Teams.Keys(team))
}

// NewKey is the only time that a key is shown.
type NewKey struct {
	auth.Key
	Secret string `json:"key"`
}

func (h teamRoutes) createKey(w http.ResponseWriter, r *http.Request, _ string) error {
	k, err := readStrictly[auth.Key](w, r)
	if err == nil {
		k.Team, err = h.managedTeam(r, k.Team)
	}
	var secret string
	k.Role = cmp.Or(k.Role, auth.Member)
	if err == nil {
		k, secret, err = h.Teams.CreateKey(k)
	}
	if err != nil {
		return err
	}
	noteCreated(r, k.ID)
	return writeJSON(w, http.StatusCreated, NewKey{k, secret})
}

func (h teamRoutes) revokeKey(w http.ResponseWriter, r *http.Request, id string) error {
	return noContent(w, h.Teams.Revoke(caller(r), id))
}
