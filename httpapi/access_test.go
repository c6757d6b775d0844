package httpapi

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/internal/auth"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/templates"
	"agentenv/snapshots"
)

// site is an API on real records and no VMs. All that the team "victim" has is named with "hidden".
type site struct {
	testing.TB
	*API
	db      *records.DB
	audited bytes.Buffer
	calls   int
	job     templates.Job
	key     auth.Key
}

func (s *site) must(err error) {
	if s.Helper(); err != nil {
		s.Fatal(err)
	}
}

// newSite calls fill, if given, to add records before they are loaded.
func newSite(t testing.TB, fill ...func(*site)) *site {
	s, dir := &site{TB: t}, t.TempDir()
	var err error
	s.db, err = records.Open(filepath.Join(dir, "records.db"))
	s.must(err)
	t.Cleanup(func() { _ = s.db.Close() })
	c := Config{MaxTimeout: time.Hour, Audit: slog.New(slog.NewTextHandler(&s.audited, nil))}
	c.Teams, err = auth.Open(s.db)
	s.must(err)
	for _, team := range []string{"victim", "other"} {
		_, err = c.Teams.Create(team, auth.Quota{})
		s.must(err)
	}
	s.must(sandbox.KernelTable(s.db).Put("current", sandbox.InstalledKernel{ID: "kernel"}))
	s.must(sandbox.Table(s.db).Put("hiddenbox", sandbox.Sandbox{
		ID: "hiddenbox", State: sandbox.Paused, AccessToken: "thetoken", Spec: sandbox.Spec{Team: "victim", TemplateID: "hiddenid"},
	}))
	s.must(templates.Table(s.db).Put("hiddenid", templates.Template{ID: "hiddenid", Team: "victim", Name: "hiddenname", Builds: []templates.Build{
		{ID: "hiddenbuild", Tags: []string{"default"}}, {ID: "hiddensnapshot", Tags: []string{"hiddentag"}, SandboxID: "hiddenbox"},
	}}))
	for _, add := range fill {
		add(s)
	}
	c.Replays, err = OpenReplays(s.db)
	s.must(err)
	engine := sandbox.NewEngine(nil, snapshots.NewClient(filepath.Join(dir, "none"), dir), time.Second)
	c.Launcher, err = sandbox.OpenLauncher(s.db, sandbox.LauncherConfig{Engine: engine, Collector: sandbox.NewCollector(nil, nil)})
	s.must(err)
	c.Sandboxes, err = sandbox.Open(s.db, c.Launcher, sandbox.Limits{})
	s.must(err)
	c.Templates, err = templates.Open(s.db, c.Launcher, c.Sandboxes, templates.Config{
		Teams: c.Teams, Defaults: templates.Size{VCPUs: 1, MemoryMiB: 256, DiskMiB: 256}, Builds: templates.BuildConfig{UploadsDir: filepath.Join(dir, "uploads")},
	})
	s.must(err)
	s.API = New(c)
	s.job, err = c.Templates.Builder.Reserve(auth.Caller{Team: "victim"}, "hiddenname", nil, templates.Size{}, 0)
	s.must(err)
	s.key, _, err = c.Teams.CreateKey(auth.Key{Team: "victim", Role: auth.Admin, Name: "hiddenkey"})
	s.must(err)
	return s
}

func (s *site) newKey(team string, role auth.Role) (auth.Key, string) {
	k, secret, err := s.Teams.CreateKey(auth.Key{Team: team, Role: role})
	s.must(err)
	return k, secret
}

// call aims a route at a name, in its path, its query and its body. Each call is from another address, and so not throttled.
func (s *site) call(rt route, key, name string) (int, string) {
	path := strings.NewReplacer("{id}", name, "{ref}", name, "{buildID}", s.job.ID, "{hash}", "abc").Replace(rt.path)
	body := fmt.Sprintf(`{"templateID":%[1]q,"target":%[1]q,"name":%[1]q,"fromTemplate":%[1]q,"tags":["tag"],"timeout":9}`, name)
	if rt.path == "/api-keys" {
		body = fmt.Sprintf(`{"team":%q}`, name)
	}
	req := httptest.NewRequestWithContext(s.Context(), rt.method, path+"?team="+name, strings.NewReader(body))
	s.calls++
	req.RemoteAddr = fmt.Sprintf("192.0.2.%d:1", s.calls%250)
	req.Header.Set("X-API-Key", key)
	w := httptest.NewRecorder()
	s.Public().ServeHTTP(w, req)
	return w.Code, w.Body.String()
}

func (s *site) expectRefusal(rt route, key string, want int) {
	s.audited.Reset()
	status, text := s.call(rt, key, "hiddenbox")
	var body Error
	if json.Unmarshal([]byte(text), &body) != nil || status != want || body.Code != want || body.Message == "" {
		s.Errorf("%s %s with the key %q gave %d %s", rt.method, rt.path, key, status, text)
	}
	if record := s.audited.String(); !strings.Contains(record, "audit=refusal") || key != "" && strings.Contains(record, key) {
		s.Errorf("%s %s was recorded as %q", rt.method, rt.path, record)
	}
}

// victims is everything that the team has on record.
func (s *site) victims() string {
	sandboxes, _ := sandbox.Table(s.db).All()
	built, _ := templates.Table(s.db).All()
	jobs, _ := templates.JobTable(s.db).All()
	text, _ := json.Marshal([]any{sandboxes, built, jobs[s.job.ID], s.Teams.Keys("victim"), s.Teams.Quota("victim")})
	return string(text)
}

// These tests go by the table of routes, so a new one cannot be forgotten.

func TestEveryRouteNeedsALiveKey(t *testing.T) {
	s := newSite(t)
	_, valid := s.newKey("default", auth.Admin)
	k, revoked := s.newKey("victim", auth.Admin)
	s.must(s.Teams.Revoke(auth.Root, k.ID))
	k, expired, err := s.Teams.CreateKey(auth.Key{Team: "victim", Role: auth.Admin, ExpiresAt: time.Now().Add(200 * time.Millisecond)})
	s.must(err)
	time.Sleep(time.Until(k.ExpiresAt))
	for _, rt := range slices.Concat(s.routes(), s.adminRoutes(), []route{{method: "GET", path: "/unknown"}, {method: "POST", path: "/health"}}) {
		for _, key := range []string{"", revoked, expired, valid[:len(valid)-1], strings.ToUpper(valid)} {
			s.expectRefusal(rt, key, http.StatusUnauthorized)
		}
	}
	for _, rt := range s.adminRoutes() {
		s.expectRefusal(rt, valid, http.StatusNotFound)
	}
}

func TestAReadOnlyKeyChangesNothingAndLearnsNoSecret(t *testing.T) {
	s := newSite(t)
	_, key := s.newKey("victim", auth.ReadOnly)
	before, seen := s.victims(), ""
	for _, rt := range s.routes() {
		if rt.method != http.MethodGet {
			s.expectRefusal(rt, key, http.StatusForbidden)
			continue
		}
		for _, name := range []string{"hiddenbox", "hiddenid", "victim"} {
			_, text := s.call(rt, key, name)
			if seen += text; strings.Contains(text, "thetoken") || strings.Contains(text, "signature") || strings.Contains(text, "hiddenkey") {
				t.Errorf("%s gave away %s", rt.path, text)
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
		for _, rt := range s.routes() {
			if rt.path == "/metrics" && team == "default" {
				continue
			}
			for _, name := range []string{"hiddenbox", "hiddenid", "victim/hiddenname", "victim/hiddenid:hiddentag", "shared/hiddenid", "victim", s.key.ID} {
				unknown := strings.NewReplacer("hidden", "absent", "victim", "nobody", s.key.ID, "nokey").Replace(name)
				status, text := s.call(rt, key, name)
				usualStatus, usual := s.call(rt, key, unknown)
				text, usual = strings.ReplaceAll(text, name, "NAME"), strings.ReplaceAll(usual, unknown, "NAME")
				// A reservation makes the caller a template of its own, with new IDs.
				if status != usualStatus || status != http.StatusAccepted && text != usual || strings.Contains(text, "hidden") {
					t.Errorf("%s %s on %s gave %d %s, and otherwise %d %s", rt.method, rt.path, name, status, text, usualStatus, usual)
				}
			}
		}
	}
	if s.victims() != before {
		t.Errorf("the team had\n%s\nand has\n%s", before, s.victims())
	}
}
