package service_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/testkit"
)

// commandsOf returns each command with its output, between bars.
func commandsOf(box *testkit.Sandbox, query string) string {
	var all []string
	for _, e := range testkit.As[[]httpapi.HistoryEntry](box.Do("GET", "commands"+query, nil).Expect(http.StatusOK)) {
		text := strings.TrimPrefix(e.Command, "sh -c ")
		if text == "" {
			text = string(e.Kind)
		}
		for _, part := range e.Output {
			text += " = " + strings.TrimSpace(part.Text)
		}
		all = append(all, text)
	}
	return strings.Join(all, " | ")
}

func changesOf(box *testkit.Sandbox, query string) string {
	var all []string
	for _, c := range testkit.As[[]httpapi.FileChange](box.Do("GET", "diff"+query, nil).Expect(http.StatusOK)) {
		all = append(all, string(c.Change)+" "+c.Path)
	}
	return strings.Join(all, ", ")
}

func TestAForkHasItsSourcesHistoryUpToTheFork(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost("history.keep_seconds = 600")
		source := h.Create()
		source.Run("echo before")
		child := source.Fork(1)[0]
		source.Run("echo source")
		child.Run("echo child")
		child.Pause()
		source.Kill()
		h.Restart()
		s.Equal(commandsOf(source, ""), "echo before = before | echo source = source")
		s.Pass(5 * time.Hour)
		source.Do("GET", "commands", nil).Expect(http.StatusNotFound)
		s.Equal(commandsOf(child, ""), "echo before = before | echo child = child")
		s.Equal(commandsOf(child, "?inherited=false"), "echo child = child")
		s.Equal(commandsOf(child, "?last=1"), "echo child = child")
		s.Equal(child.State(), "paused")
		child.Post("rollback", nil).Expect(http.StatusOK)
		s.Equal(commandsOf(child, "?last=1"), "rollback")
	})
}

func TestAnEndIsExplainedToItsTeamAlone(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		red, blue := h.NewTeam("red", auth.Quota{}), h.NewTeam("blue", auth.Quota{})
		killed, late := red.Create(), red.Create(testkit.Object{"timeout": 10, "metadata": testkit.Object{"run": "7"}})
		killed.Do("GET", "ending", nil).Expect(http.StatusConflict)
		killed.Kill()
		s.Pass(time.Minute)
		killed.Do("GET", "", nil).Expect(http.StatusNotFound, "killed at 2000-01-01T")
		late.Post("pause", nil).Expect(http.StatusNotFound, "deadline")
		late.Do("GET", "ending", nil).Expect(http.StatusOK, `"run":"7"`)
		for _, action := range []string{"", "ending", "commands", "logs"} {
			reply := blue.Sandbox(killed.Connection).Do("GET", action, nil).Expect(http.StatusNotFound)
			s.Equal(strings.Contains(reply.Body, "killed"), false)
		}
		h.Do("DELETE", "/teams/red", nil).Expect(http.StatusNoContent)
		s.Pass(time.Minute)
		h.NewTeam("red", auth.Quota{}).Sandbox(killed.Connection).Do("GET", "commands", nil).Expect(http.StatusNotFound)
	})
}

func TestLabelsChangeInAnyStateAndCopiesTakeTheirOwn(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		box := h.Create(testkit.Object{"metadata": testkit.Object{"run": "7", "pending": "yes"}})
		box.Run("echo state >/dev/shm/f")
		box.Pause()
		box.Do("PATCH", "metadata", `{"reward":"0.5","pending":null}`).Expect(http.StatusOK)
		box.Do("PATCH", "metadata", `{"agentenv.cpus":"2"}`).Expect(http.StatusBadRequest, "create")
		box.Do("PATCH", "metadata", `{"reward":0.5}`).Expect(http.StatusBadRequest)
		box.Do("PATCH", "metadata", testkit.Object{"long": strings.Repeat("x", 64<<10)}).Expect(http.StatusBadRequest, "limit")
		h.Restart()
		s.Equal(box.Get().Metadata, map[string]string{"run": "7", "reward": "0.5"})

		box.Post("fork", nil).Expect(http.StatusConflict)
		forked := testkit.As[[]httpapi.Forked](box.Post("fork", `{"allowPaused":true,"timeout":600,"metadata":{"reward":null,"branch":"a"}}`).Expect(http.StatusCreated))
		child := h.Sandbox(*forked[0].Sandbox)
		s.Equal(child.Get().Metadata, map[string]string{"run": "7", "branch": "a"})
		s.Equal(child.Run("cat /dev/shm/f"), "state")
		for _, body := range []string{`{"allowPaused":true,"name":"full","metadata":{"step":"3"}}`, `{"allowPaused":true,"name":"disk","memory":false}`} {
			box.Post("snapshots", body).Expect(http.StatusCreated)
		}
		s.Equal(len(testkit.As[[]httpapi.Snapshot](h.Do("GET", "/snapshots?metadata=step%3D3", nil))), 1)
		s.Equal(box.State(), "paused")
		s.Equal(len(h.List("metadata=reward%3D0.5&idPrefix="+box.ID[:8])), 1)
		s.Equal(len(h.List("idPrefix=0")), 0)
		box.Kill()
		s.Equal(h.Create(testkit.Object{"templateID": "full"}).Run("cat /dev/shm/f"), "state")
	})
}

func TestADiffLeavesWhatItReadsAsItIs(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		h := s.AddHost()
		red, blue := h.NewTeam("red", auth.Quota{}), h.NewTeam("blue", auth.Quota{})
		source := red.Create()
		source.Run("echo 0 >/both")
		saved := source.Snapshot("saved")
		forks := source.Fork(2)
		a, b := forks[0], forks[1]
		a.Run("echo a >/both; echo a >/a")
		b.Run("echo bb >/b")
		source.Kill()
		for range 2 {
			s.Equal(changesOf(a, ""), "added /a, changed /both")
			s.Equal(changesOf(a, "?against="+b.ID), "added /a, deleted /b, changed /both")
			s.Equal(changesOf(a, "?path=/both&against="+saved), "changed /both")
			a.Do("GET", "diff?patch=true", nil).Expect(http.StatusOK, `-0\n+a\n`)
			a.Do("GET", "archive?path=/a", nil).Expect(http.StatusOK, "a\n")
			a.Do("GET", "export", nil).Expect(http.StatusOK, `name="top"`, `name="base"`, `name="end"`)
			a.Post("pause", nil)
			b.Post("pause", nil)
			h.Restart()
		}
		s.Equal(a.State()+b.State(), "pausedpaused")
		a.Do("GET", "archive?path=/none", nil).Expect(http.StatusNotFound)
		blue.Create().Do("GET", "diff?against="+a.ID, nil).Expect(http.StatusNotFound)
		blue.Do("GET", "/templates/red%2Fsaved/export", nil).Expect(http.StatusNotFound)
		h.WithKey(h.NewKey("red", auth.ReadOnly)).Sandbox(a.Connection).Do("GET", "export", nil).Expect(http.StatusForbidden)
	})
}

func TestHistoryAndDiffReachAcrossNodes(t *testing.T) {
	testkit.Run(t, func(s *testkit.Site) {
		one, two := s.AddNode("one", "limits.max_running = 4"), s.AddNode("two", "limits.max_running = 4")
		source := one.Create()
		source.Run("echo 0 >/f")
		byNode := map[string]*testkit.Sandbox{}
		forks := source.Fork(5)
		for _, child := range forks {
			byNode[child.Get().Node] = child
		}
		a, b := byNode["one"], byNode["two"]
		for _, other := range append(forks, source) {
			if other != a && other != b {
				other.Kill()
			}
		}
		a.Run("echo a >/f")
		b.Run("echo b >/g")
		for range 2 {
			for _, h := range []*testkit.Host{one, two} {
				s.Equal(commandsOf(a.Through(h), ""), "echo 0 >/f | echo a >/f")
				s.Equal(commandsOf(b.Through(h), ""), "echo 0 >/f | echo b >/g")
				s.Equal(changesOf(a.Through(h), "")+"; "+changesOf(b.Through(h), ""), "changed /f; added /g")
				s.Equal(changesOf(a.Through(h), "?against="+b.ID), "changed /f, deleted /g")
				b.Through(h).Do("GET", "export", nil).Expect(http.StatusOK, `name="end"`)
				source.Through(h).Do("GET", "", nil).Expect(http.StatusNotFound, "killed")
			}
			a.Post("pause", nil)
			b.Post("pause", nil)
		}
		b.Kill()
		s.Equal(commandsOf(b.Through(one), ""), "echo 0 >/f | echo b >/g")
	})
}

func TestAForkThatHasMovedIsComparedWithItsStart(t *testing.T) {
	for name, move := range map[string]func(box *testkit.Sandbox, from, to *testkit.Host){
		"drained": func(box *testkit.Sandbox, _, to *testkit.Host) {
			to.Do("POST", "/nodes/"+box.Get().Node+"/drain", nil).Expect(http.StatusNoContent)
		},
		"paused and lost": func(box *testkit.Sandbox, from, to *testkit.Host) {
			box.Pause()
			to.Pass(time.Second)
			from.PowerCut()
			to.Pass(2 * testkit.Lease)
			box.Resume()
		},
	} {
		t.Run(name, func(t *testing.T) {
			testkit.Run(t, func(s *testkit.Site) {
				nodes := map[string]*testkit.Host{"a": s.AddNode("a"), "b": s.AddNode("b"), "c": s.AddNode("c")}
				source := nodes["a"].Create()
				source.Run("echo 0 >/f")
				child := source.Fork(1)[0]
				source.Kill()
				child.Run("echo 1 >/g")
				first := child.Get().Node
				other := nodes[map[string]string{"a": "b", "b": "c", "c": "a"}[first]]
				child = child.Through(other)
				move(child, nodes[first], other)
				for range 2 {
					s.Pass(time.Minute)
					other.Do("POST", "/gc", nil).Expect(http.StatusNoContent)
				}
				s.Equal([]any{child.Get().Node != first, changesOf(child, "")}, []any{true, "added /g"})
			})
		})
	}
}
