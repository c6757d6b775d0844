package httpapi

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

// Team is a team with what it uses.
type Team struct {
	auth.Team
	Running   sandbox.Load `json:"running"`
	StoredMiB int64        `json:"storedMiB"`
}

// readStrictly refuses unknown fields, since a mistyped limit or expiry would be no limit.
func readStrictly[T any](w http.ResponseWriter, r *http.Request) (body T, err error) {
	raw, err := readJSON[json.RawMessage](w, r)
	if err != nil {
		return body, err
	}
	decoder := json.NewDecoder(bytes.NewReader(raw))
	if decoder.DisallowUnknownFields(); len(raw) > 0 {
		if err := decoder.Decode(&body); err != nil {
			return body, badRequest("the body is not valid: %.200s", err.Error())
		}
	}
	return body, nil
}

func (a *API) listTeams(w http.ResponseWriter, r *http.Request, _ string) error {
	teams, who := []Team{}, caller(r)
	for _, t := range a.Teams.List() {
		if t.Name == who.Team || who.Operator() {
			stored, err := a.Templates.Stored(r.Context(), t.Name)
			if err != nil {
				return err
			}
			teams = append(teams, Team{t, a.directory.Load(t.Name), stored >> 20})
		}
	}
	return writeJSON(w, http.StatusOK, teams)
}

func (a *API) createTeam(w http.ResponseWriter, r *http.Request, _ string) error {
	team, err := readStrictly[auth.Team](w, r)
	if err == nil {
		team, err = a.Teams.Create(team.Name, team.Quota)
	}
	if err != nil {
		return err
	}
	made(r, team.Name)
	return writeJSON(w, http.StatusCreated, team)
}

func (a *API) setQuota(w http.ResponseWriter, r *http.Request, name string) error {
	quota, err := readStrictly[auth.Quota](w, r)
	if err == nil {
		_, err = a.Teams.SetQuota(name, quota)
	}
	return noContent(w, err)
}

// managed returns the team whose keys a request is about, by default the caller's.
func (a *API) managed(r *http.Request, team string) (string, error) {
	who := caller(r)
	if team = cmp.Or(team, who.Team); team != who.Team && !who.Operator() {
		return "", auth.NoTeam(team)
	}
	_, err := a.Teams.Get(team)
	return team, err
}

func (a *API) listKeys(w http.ResponseWriter, r *http.Request, _ string) error {
	team, err := a.managed(r, r.URL.Query().Get("team"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, a.Teams.Keys(team))
}

// NewKey is the only time that a key is shown.
type NewKey struct {
	auth.Key
	Secret string `json:"key"`
}

func (a *API) createKey(w http.ResponseWriter, r *http.Request, _ string) error {
	k, err := readStrictly[auth.Key](w, r)
	if err == nil {
		k.Team, err = a.managed(r, k.Team)
	}
	var secret string
	if k.Role = cmp.Or(k.Role, auth.Member); err == nil {
		k, secret, err = a.Teams.CreateKey(k)
	}
	if err != nil {
		return err
	}
	made(r, k.ID)
	return writeJSON(w, http.StatusCreated, NewKey{k, secret})
}

func (a *API) revokeKey(w http.ResponseWriter, r *http.Request, id string) error {
	return noContent(w, a.Teams.Revoke(caller(r), id))
}
