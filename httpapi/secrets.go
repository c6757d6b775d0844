package httpapi

import (
	"net/http"
	"time"

	"agentenv/internal/secrets"
)

// secretRoutes are the routes on a team's secrets. A path names one by its ID or its name.
type secretRoutes struct{ *Config }

// Secret is all that the API tells of one.
type Secret struct {
	SecretID              string            `json:"secretID"`
	Name                  string            `json:"name"`
	CurrentVersion        int64             `json:"currentVersion"`
	Metadata              map[string]string `json:"metadata"`
	Placeholder           string            `json:"placeholder"`
	RandomizedPlaceholder bool              `json:"randomizedPlaceholder"`
	CreatedAt             time.Time         `json:"createdAt"`
	UpdatedAt             time.Time         `json:"updatedAt"`
}

func describeSecret(s secrets.Secret) Secret {
	if s.Metadata == nil {
		s.Metadata = map[string]string{}
	}
	return Secret{s.ID, s.Name, s.Version, s.Metadata, s.Placeholder(), s.Random != "", s.CreatedAt, s.UpdatedAt}
}

// SecretValue is the body of a create or an update.
type SecretValue struct {
	Name                  string            `json:"name,omitempty"`
	Value                 *string           `json:"value"`
	Metadata              map[string]string `json:"metadata,omitempty"`
	RandomizedPlaceholder *bool             `json:"randomizedPlaceholder,omitempty"`
}

func readSecret(w http.ResponseWriter, r *http.Request) (SecretValue, error) {
	req, err := readJSON[SecretValue](w, r)
	if err == nil && req.Value == nil {
		err = badRequest("value is required")
	}
	return req, err
}

func (h secretRoutes) create(w http.ResponseWriter, r *http.Request, _ string) error {
	req, err := readSecret(w, r)
	if err != nil {
		return err
	}
	s, err := h.Exits.Secrets.Create(caller(r).Team, req.Name, *req.Value, req.Metadata, req.RandomizedPlaceholder != nil && *req.RandomizedPlaceholder)
	if err != nil {
		return err
	}
	noteCreated(r, s.ID)
	return writeJSON(w, http.StatusCreated, describeSecret(s))
}

func (h secretRoutes) update(w http.ResponseWriter, r *http.Request, reference string) error {
	req, err := readSecret(w, r)
	if err != nil {
		return err
	}
	s, err := h.Exits.Secrets.Get(caller(r).Team, reference)
	if err != nil {
		return err
	}
	if asked := req.RandomizedPlaceholder; asked != nil && *asked != (s.Random != "") {
		return badRequest("an update cannot change a secret's placeholder; delete the secret and make it again")
	}
	if s, err = h.Exits.Secrets.Update(s.Team, s.ID, *req.Value, req.Metadata); err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, describeSecret(s))
}

func (h secretRoutes) get(w http.ResponseWriter, r *http.Request, reference string) error {
	s, err := h.Exits.Secrets.Get(caller(r).Team, reference)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, describeSecret(s))
}

func (h secretRoutes) list(w http.ResponseWriter, r *http.Request, _ string) error {
	return writePage(w, r.URL.Query(), h.Exits.Secrets.List(caller(r).Team), func(s secrets.Secret) cursor { return cursorAt(s.CreatedAt, s.ID) }, describeSecret)
}

func (h secretRoutes) delete(w http.ResponseWriter, r *http.Request, reference string) error {
	return noContent(w, h.Exits.Secrets.Delete(caller(r).Team, reference))
}
