package mcpgateway

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"
)

const testCatalog = `
registry:
  note-book-mcp-server:
    type: server
    image: mcp/notes
    secrets:
      - {name: note-book-mcp-server.token, env: NOTES_ACCESS_TOKEN}
    env:
      - {name: HEADERS, value: '{"Authorization": "Bearer $NOTES_ACCESS_TOKEN"}'}
      - {name: URL, value: "http://{{note-book-mcp-server.db.host}}:{{note-book-mcp-server.db.port|or:80}}"}
      - {name: DEBUG, value: "{{note-book-mcp-server.debug}}"}
    config:
      - name: note-book-mcp-server
        required: [db]
        properties:
          db: {type: object, required: [host], properties: {host: {type: string}, port: {type: integer}}}
          debug: {type: boolean}
          unused: {type: string}
  files:
    image: mcp/files
    disableNetwork: true
    user: "{{files.user}}"
    command: [--read, "{{files.paths|volume-target|into}}"]
    volumes: ["{{files.paths|volume|into}}", "{{files.cache}}:/cache"]
    config: [{name: files, properties: {paths: {type: array}, cache: {type: string}, user: {type: string}}}]
  files-mcp:
    image: mcp/other-files
    secrets: [{name: files-mcp.key, env: KEY}]
  search:
    image: mcp/search
    secrets: [{name: search.password, env: SEARCH_API_KEY}]
  hosted: {type: remote}
  careless:
    image: mcp/careless
    secrets: [{name: careless.key, env: KEY}]
    command: [--key, $KEY]
  novel: {image: mcp/novel, command: ["{{novel.x|reverse}}"]}
  broken: {command: 7}
`

func serveText(t *testing.T, status int, text string) string {
	t.Helper()
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, text)
	}))
	t.Cleanup(web.Close)
	return web.URL
}

func parseWith(t *testing.T, url, config string) ([]spec, error) {
	c := &catalog{url: url, dir: t.TempDir()}
	return parseConfig(config, func(name string) ([]entry, error) { return c.lookUp(t.Context(), name) })
}

func TestWhatAConfigMeans(t *testing.T) {
	type env = map[string]string
	url := serveText(t, http.StatusOK, testCatalog)
	for config, want := range map[string]spec{
		`"a": {"command": "npx", "args": ["x y"], "envs": {"K": "v"}, "installCmd": "make"}`: {Name: "a", Args: []string{"npx", "x y"}, Env: env{"K": "v"}, Install: "make"},
		`"files": {"image": "mine:1", "volumes": ["data:/data:ro"], "args": null}`:           {Name: "files", Image: "mine:1", Volumes: []string{"data:/data:ro"}},
		`"github/a/b.js": {"runCmd": "npm start", "installCmd": "npm ci"}`: {
			Name: "github/a/b.js", Repository: "https://github.com/a/b.js", Args: []string{"bash", "-c", "npm start"}, Install: "npm ci",
		},
		`"noteBook": {"notesAccessToken": "t", "dbHost": "$NOTES_ACCESS_TOKEN{{x}}", "dbPort": 12345678, "debug": false}`: {Name: "noteBook", Image: "mcp/notes", Env: env{
			"NOTES_ACCESS_TOKEN": "t", "HEADERS": `{"Authorization": "Bearer t"}`, "URL": "http://$NOTES_ACCESS_TOKEN{{x}}:12345678", "DEBUG": "false",
		}},
		`"note-book-mcp-server": {"token": "t", "db.host": "h"}`: {Name: "note-book-mcp-server", Image: "mcp/notes", Env: env{
			"NOTES_ACCESS_TOKEN": "t", "HEADERS": `{"Authorization": "Bearer t"}`, "URL": "http://h:80",
		}},
		`"files": {"paths": ["/a b", "/c"], "user": "7"}`: {
			Name: "files", Image: "mcp/files", Env: env{}, Args: []string{"--read", "/a b", "/c"}, Volumes: []string{"/a b:/a b", "/c:/c"}, User: "7", NoNetwork: true,
		},
		`"files": {"key": "k"}`:     {Name: "files", Image: "mcp/other-files", Env: env{"KEY": "k"}},
		`"search": {"apiKey": "k"}`: {Name: "search", Image: "mcp/search", Env: env{"SEARCH_API_KEY": "k"}},
	} {
		if got, err := parseWith(t, url, "{"+config+"}"); err != nil || !reflect.DeepEqual(got, []spec{want}) {
			t.Errorf("%s:\n got %+v, %v\nwant %+v", config, got, err, want)
		}
	}
}

func TestARefusalNamesTheCauseAndNoValue(t *testing.T) {
	var many []string
	for i := range maxServers + 1 {
		many = append(many, fmt.Sprintf(`"s%d": {}`, i))
	}
	url := serveText(t, http.StatusOK, testCatalog)
	for config, want := range map[string]string{
		`{"a": hunter2`:                     "must be a JSON object",
		`null`:                              "must be a JSON object",
		"{" + strings.Join(many, ",") + "}": "the limit is 64",
		`{"a": "hunter2"}`:                  `server "a": its options must be a JSON object`,
		`{"../a": {"command": "x"}}`:        "a name is github/OWNER/REPO, or",
		`{"a.b": {"command": "x"}, "A-b": {"command": "x"}}`:     "differ only in case or punctuation",
		`{"a": {"command": "x", "image": "y"}}`:                  "both a command and an image",
		`{"a": {"command": ""}}`:                                 "command is empty",
		`{"a": {"command": ["x"]}}`:                              "command must be a string",
		`{"a": {"command": "x", "args": "hunter2"}}`:             "args must be a list of strings",
		`{"a": {"command": "x", "args": ["\u0000"]}}`:            "NUL",
		`{"a": {"command": "x", "envs": {"K": 1}}}`:              "envs must be an object whose values are strings",
		`{"a": {"command": "x", "envs": {"K=hunter2": ""}}}`:     `the variable "K"`,
		`{"a": {"command": "x", "volumes": []}}`:                 `no option "volumes", only args, command, envs, installCmd`,
		`{"a": {"image": ""}}`:                                   "image is empty",
		`{"a": {"image": "--privileged"}}`:                       "not the name of an image",
		`{"a": {"image": "ab", "volumes": ["/x"]}}`:              "must be SOURCE:/TARGET",
		`{"github/a": {"runCmd": "x"}}`:                          "must be github/OWNER/REPO",
		`{"github/a/..": {"runCmd": "x"}}`:                       "must be github/OWNER/REPO",
		`{"github/a/b": {}}`:                                     "it needs runCmd",
		`{"unheard": {}}`:                                        `no such name. To do without the catalog, give it as {"image"`,
		`{"hosted": {}}`:                                         `its type is "remote"`,
		`{"careless": {"key": "hunter2"}}`:                       "a secret in its arguments",
		`{"novel": {}}`:                                          `the filter "reverse"`,
		`{"broken": {}}`:                                         "malformed",
		`{"search": {"token": "hunter2"}}`:                       `no option "token", only password`,
		`{"search": {"apiKey": "hunter2", "password": "other"}}`: "are the same option",
		`{"search": {"apiKey": ["hunter2"]}}`:                    "must be a string, a number or a boolean",
		`{"files": {"paths": "/a"}}`:                             "paths must be a list of strings",
		`{"noteBook": {}}`:                                       "it needs the option db.host",
		`{"noteBook": {"dbHost": "h", "unused": "hunter2"}}`:     `lists the option "unused", but does not pass it`,
	} {
		if _, err := parseWith(t, url, config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.80s: got %v, want %q", config, err, want)
		}
	}
}

func TestOnlyTheCatalogsNamesNeedTheCatalog(t *testing.T) {
	for want, url := range map[string]string{
		"answered with status 503": serveText(t, http.StatusServiceUnavailable, ""),
		"not YAML or JSON":         serveText(t, http.StatusOK, "<html>"),
		"over the limit of 32 MiB": serveText(t, http.StatusOK, strings.Repeat(" ", maxCatalogBytes+1)),
		"unsupported protocol":     "nowhere?key=hunter2",
	} {
		if _, err := parseWith(t, url, `{"search": {}}`); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %q", err, want)
		}
		if _, err := parseWith(t, url, `{"search": {"command": "x"}}`); err != nil {
			t.Error(err)
		}
	}
}
