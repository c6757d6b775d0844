package httpapi_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/engine"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
	"agentenv/internal/testkit"
)

// site is a host on which all that the team "victim" has is named with "hidden".
type site struct {
	testing.TB
	*testkit.Host
	calls int
	job   build.Job
	key   auth.Key
}

// newSite calls fill, if given, to add records before they are loaded.
func newSite(t testing.TB, fill ...func(*records.DB)) *site {
	s := &site{TB: t, Host: testkit.NewSite(t).AddEmptyHost()}
	db := s.OpenRecords()
	s.Must(engine.KernelTable(db).Put("current", engine.Kernel{ID: "kernel"}))
	s.Must(sandbox.Table(db).Put("hiddenbox", sandbox.Sandbox{
		ID: "hiddenbox", State: sandbox.Paused, AccessToken: "thetoken", Spec: sandbox.Spec{Team: "victim", TemplateID: "hiddenid"},
	}))
	s.Must(templates.Table(db).Put("hiddenid", templates.Template{ID: "hiddenid", Team: "victim", Name: "hiddenname", Builds: []templates.Build{
		{ID: "hiddenbuild", Tags: []string{"default"}}, {ID: "hiddensnapshot", Tags: []string{"hiddentag"}, SandboxID: "hiddenbox"},
	}}))
	for _, add := range fill {
		add(db)
	}
	s.Must(db.Close())
	s.Start()
	var err error
	for _, team := range []string{"victim", "other"} {
		_, err = s.Node.Teams.Create(team, auth.Quota{})
		s.Must(err)
	}
	s.job, err = s.Node.Builder.Reserve(auth.Caller{Team: "victim"}, "hiddenname", nil, templates.Size{}, 0)
	s.Must(err)
	s.key, _, err = s.Node.Teams.CreateKey(auth.Key{Team: "victim", Role: auth.Admin, Name: "hiddenkey"})
	s.Must(err)
	return s
}

func (s *site) newKey(team string, role auth.Role) (auth.Key, string) {
	k, secret, err := s.Node.Teams.CreateKey(auth.Key{Team: team, Role: role})
	s.Must(err)
	return k, secret
}

// call aims a route at a name, in its path, its query and its body. Each call is from another address, and so not throttled.
func (s *site) call(rt httpapi.Route, key, name string) (int, string) {
	path := strings.NewReplacer("{id}", name, "{ref}", name, "{buildID}", s.job.ID, "{hash}", "abc").Replace(rt.Path)
	body := fmt.Sprintf(`{"templateID":%[1]q,"target":%[1]q,"name":%[1]q,"fromTemplate":%[1]q,"tags":["tag"],"timeout":9}`, name)
	if rt.Path == "/api-keys" {
		body = fmt.Sprintf(`{"team":%q}`, name)
	}
	req := httptest.NewRequestWithContext(s.Context(), rt.Method, path+"?team="+name, strings.NewReader(body))
	s.calls++
	req.RemoteAddr = fmt.Sprintf("192.0.2.%d:1", s.calls%250)
	req.Header.Set("X-API-Key", key)
	w := httptest.NewRecorder()
	s.API().Public().ServeHTTP(w, req)
	return w.Code, w.Body.String()
}

func (s *site) expectRefusal(rt httpapi.Route, key string, want int) {
	s.Audit.Take()
	status, text := s.call(rt, key, "hiddenbox")
	var body httpapi.Error
	if json.Unmarshal([]byte(text), &body) != nil || status != want || body.Code != want || body.Message == "" {
		s.Errorf("%s %s with the key %q gave %d %s", rt.Method, rt.Path, key, status, text)
	}
	if record := s.Audit.Take(); !strings.Contains(record, "audit=refusal") || key != "" && strings.Contains(record, key) {
		s.Errorf("%s %s was recorded as %q", rt.Method, rt.Path, record)
	}
}

// victims is everything that the team has on record.
func (s *site) victims() string {
	sandboxes, _ := sandbox.Table(s.Node.DB).All()
	built, _ := templates.Table(s.Node.DB).All()
	jobs, _ := build.JobTable(s.Node.DB).All()
	text, _ := json.Marshal([]any{sandboxes, built, jobs[s.job.ID], s.Node.Teams.Keys("victim"), s.Node.Teams.Quota("victim")})
	return string(text)
}

// These tests go by the table of routes, so a new one cannot be forgotten.

func TestEveryRouteNeedsALiveKey(t *testing.T) {
	s := newSite(t)
	_, valid := s.newKey("default", auth.Admin)
	k, revoked := s.newKey("victim", auth.Admin)
	s.Must(s.Node.Teams.Revoke(auth.Root, k.ID))
	k, expired, err := s.Node.Teams.CreateKey(auth.Key{Team: "victim", Role: auth.Admin, ExpiresAt: time.Now().Add(200 * time.Millisecond)})
	s.Must(err)
	time.Sleep(time.Until(k.ExpiresAt))
	for _, rt := range slices.Concat(s.API().Routes(), s.API().AdminRoutes(), []httpapi.Route{{Method: "GET", Path: "/unknown"}, {Method: "POST", Path: "/health"}}) {
		for _, key := range []string{"", revoked, expired, valid[:len(valid)-1], strings.ToUpper(valid)} {
			s.expectRefusal(rt, key, http.StatusUnauthorized)
		}
	}
	for _, rt := range s.API().AdminRoutes() {
		s.expectRefusal(rt, valid, http.StatusNotFound)
	}
}

func TestAReadOnlyKeyChangesNothingAndLearnsNoSecret(t *testing.T) {
	s := newSite(t)
	_, key := s.newKey("victim", auth.ReadOnly)
	before, seen := s.victims(), ""
	for _, rt := range s.API().Routes() {
		if rt.Method != http.MethodGet {
			s.expectRefusal(rt, key, http.StatusForbidden)
			continue
		}
		for _, name := range []string{"hiddenbox", "hiddenid", "victim"} {
			_, text := s.call(rt, key, name)
			if seen += text; strings.Contains(text, "thetoken") || strings.Contains(text, "signature") || strings.Contains(text, "hiddenkey") {
				t.Errorf("%s gave away %s", rt.Path, text)
			}
		}
	}
	if s.victims() != before || !strings.Contains(seen, "hiddenbuild") || !strings.Contains(seen, `"pauseMode"`) {
		t.Error("it has changed something, or could not read")
	}
}

func TestAnotherTeamsThingsLookAsIfTheyDidNotExist(t *testing.T) {
	s := newSite(t)
	before := s.victims()
	// The operator's own team is no exception, short of its admins.
	for team, role := range map[string]auth.Role{"other": auth.Admin, "default": auth.ReadOnly} {
		_, key := s.newKey(team, role)
		for _, rt := range s.API().Routes() {
			if rt.Path == "/metrics" && team == "default" {
				continue
			}
			for _, name := range []string{"hiddenbox", "hiddenid", "victim/hiddenname", "victim/hiddenid:hiddentag", "shared/hiddenid", "victim", s.key.ID} {
				unknown := strings.NewReplacer("hidden", "absent", "victim", "nobody", s.key.ID, "nokey").Replace(name)
				status, text := s.call(rt, key, name)
				usualStatus, usual := s.call(rt, key, unknown)
				text, usual = strings.ReplaceAll(text, name, "NAME"), strings.ReplaceAll(usual, unknown, "NAME")
				// These make the caller a template or a volume of its own, with new IDs.
				made := status == http.StatusAccepted || status == http.StatusCreated && rt.Path == "/volumes"
				if status != usualStatus || !made && text != usual || strings.Contains(text, "hidden") {
					t.Errorf("%s %s on %s gave %d %s, and otherwise %d %s", rt.Method, rt.Path, name, status, text, usualStatus, usual)
				}
			}
		}
	}
	if s.victims() != before {
		t.Errorf("the team had\n%s\nand has\n%s", before, s.victims())
	}
}

// FuzzRequest goes through the proxy's and the router's reading of a request, and the handlers that start nothing.
func FuzzRequest(f *testing.F) {
	s := newSite(f)
	_, key := s.newKey("other", auth.ReadOnly)
	public := s.API().Public()
	f.Add("GET", "api.test", "/v2/sandboxes", "metadata=a%3Db&state=paused&limit=2&nextToken=MSBh&startedAfter=2020-01-01T00:00:00Z", "")
	f.Add("GET", "api.test", "/templates/victim/hiddenname/builds", "tags=a,b", "")
	f.Add("POST", "49983-abcdefghijklmn.test", "/files", "signature=v1_a&signature_expiration=1&path=a", "hiddenbox")
	f.Add("PUT", "api.test", "/uploads/a/b/1/", "signature=a", "")
	f.Fuzz(func(t *testing.T, method, host, path, query, id string) {
		s.Audit.Take()
		s.API().ForgetFailures()
		req := &http.Request{Method: method, Host: host, URL: &url.URL{Path: path, RawQuery: query}, Body: http.NoBody, Header: http.Header{"X-Api-Key": {key}}}
		req.Header.Set(httpapi.SandboxHeader, id)
		w := httptest.NewRecorder()
		public.ServeHTTP(w, req.WithContext(t.Context()))
		audited := s.Audit.Take()
		if w.Code == http.StatusInternalServerError || w.Code < 300 && strings.Contains(w.Body.String(), "hidden") || strings.Count(audited, "\n") > 1 {
			t.Fatalf("%d %s, recorded as %s", w.Code, w.Body, audited)
		}
	})
}
