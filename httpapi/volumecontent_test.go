package httpapi

import (
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/testkit/memnet"
	"agentenv/internal/volumestore"
)

// contentAPI returns a function that makes one call to the content API of a new volume of 1 MiB.
func contentAPI(t *testing.T) func(method, target string, body io.Reader) (int, string) {
	store, err := volumestore.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	service := memnet.Serve(store.Handler())
	client, id := volumestore.NewClientOver(service.Dial), uuid.NewString()
	api := memnet.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := serveVolumeContent(w, r, client, id, path.Base(r.URL.Path)); err != nil {
			writeContentError(w, r, err)
		}
	}))
	t.Cleanup(func() {
		time.Sleep(time.Second) // net/http lingers over a connection whose body it has not read
		api.Close()
		client.Close()
		service.Close()
		store.Close()
	})
	if err := client.Create(t.Context(), id, 1<<20); err != nil {
		t.Fatal(err)
	}
	return func(method, target string, body io.Reader) (int, string) {
		req, _ := http.NewRequestWithContext(t.Context(), method, "http://api/"+target, body)
		resp, err := api.Client().Do(req)
		if err != nil {
			return 0, err.Error()
		}
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		return resp.StatusCode, string(text)
	}
}

func TestTheContentAPI(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		call := contentAPI(t)
		for _, step := range []struct {
			request, body string
			status        int
			answer        string
		}{
			{"GET dir?path=/", "", 200, "[]"},
			{"PUT file?path=a/b/file", "one", 404, `"code":"not_found"`},
			{"PUT file?path=a/b/file&force=true", "one", 201, `"name":"file","type":"file","path":"/a/b/file","size":3,"mode":438,"uid":9090,"gid":9090`},
			{"PUT file?path=/a/b/file", "two", 409, "exists already"},
			{"PATCH path?path=/a/b/file", `{"uid":5,"mode":384}`, 200, `"mode":384,"uid":5,"gid":9090`},
			{"PUT file?path=/a/b/file&force=true&gid=6", "three", 201, `"size":5,"mode":384,"uid":5,"gid":6`},
			{"PUT file?path=/a/b/file&force=true", strings.Repeat("x", 2<<20), 507, "the volume is full"},
			{"GET file?path=/../../a/./b/file", "", 200, "three"},
			{"PUT file?path=/a/b/file/below&force=true", "x", 400, "not a directory"},
			{"PUT file?path=/a&force=true", "x", 409, "exists already"},
			{"PUT file?path=/empty", "", 201, `"size":0`},
			{"GET file?path=/empty", "", 200, ""},
			{"GET file?path=/a", "", 400, "is a directory"},
			{"GET dir?path=/empty", "", 400, "not a directory"},
			{"POST dir?path=/a", "", 409, `"code":"conflict"`},
			{"POST dir?path=/a&force=true", "", 201, `"type":"directory"`},
			{"POST dir?path=/empty&force=true", "", 409, "exists already"},
			{"POST dir?path=/c/d&mode=448", "", 404, "does not exist"},
			{"POST dir?path=/c/d&mode=448&uid=7&force=true", "", 201, `"mode":448,"uid":7`},
			{"GET path?path=/c", "", 200, `"mode":511,"uid":7`},
			{"GET dir?path=/&depth=3", "", 200, `"path":"/a/b/file"`},
			{"GET dir?path=/&depth=11", "", 400, "depth must be at most 10"},
			{"GET path", "", 400, "path is required"},
			{"GET path?path=a%00", "", 400, "zero byte"},
			{"POST dir?path=/" + strings.Repeat("n", 256), "", 400, "too long"},
			{"POST dir?path=/e&mode=rwx", "", 400, "mode must be a decimal number"},
			{"POST dir?path=/e&force=perhaps", "", 400, "force must be true or false"},
			{"PATCH path?path=/a", `{"mode":65535}`, 400, "mode must be at most"},
			{"PATCH path?path=/a", `{"uid":-1}`, 400, "uid is out of range"},
			{"DELETE file?path=/a", "", 405, "no route"},
			{"DELETE path?path=/a/..", "", 400, "cannot be removed"},
			{"DELETE path?path=/a", "", 204, ""},
			{"DELETE path?path=/a", "", 404, "does not exist"},
		} {
			method, target, _ := strings.Cut(step.request, " ")
			if status, answer := call(method, target, strings.NewReader(step.body)); status != step.status || !strings.Contains(answer, step.answer) {
				t.Errorf("%.60s: got %d %s, want %d %s", step.request, status, answer, step.status, step.answer)
			}
		}
		var entries []volumestore.Entry
		if _, listing := call("GET", "dir?path=/", nil); json.Unmarshal([]byte(listing), &entries) != nil || len(entries) != 2 {
			t.Errorf("the top folder has %s", listing)
		}
	})
}

func TestAnUploadThatIsCutOffLeavesTheOldFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		call := contentAPI(t)
		call("PUT", "file?path=/file", strings.NewReader("old"))
		part := io.MultiReader(strings.NewReader(strings.Repeat("x", 900<<10)), iotest.ErrReader(io.ErrClosedPipe))
		if status, answer := call("PUT", "file?path=/file&force=true", part); status != 0 {
			t.Errorf("got %d %s", status, answer)
		}
		synctest.Wait()
		if _, content := call("GET", "file?path=/file", nil); content != "old" {
			t.Errorf("the file has %.20q", content)
		}
		if status, answer := call("PUT", "file?path=/next", strings.NewReader(strings.Repeat("x", 900<<10))); status != http.StatusCreated {
			t.Errorf("the space has not come back: %s", answer)
		}
	})
}
