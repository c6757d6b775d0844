package bench

import (
	"errors"
	"net/http"

	"agentenv/httpapi"
	"agentenv/internal/templates"
)

// measureDocker compares a create of the template docker with a cold start of its daemon, each up to the answer of docker ps.
// A server without that template gets no rows.
func measureDocker(t *steps) error {
	const warm, cold, list = "create of docker to the answer of docker ps", "cold start of the daemon to the answer of docker ps", "docker ps"
	r := t.runner
	_, err := r.Call(r.ctx, http.MethodGet, "/templates/aliases/"+templates.Docker, nil, nil)
	if refusal, ok := errors.AsType[*httpapi.Error](err); ok && refusal.Code == http.StatusNotFound {
		return r.Step("Skipped: docker, since agentenv setup --docker has not made that template", func() error { return nil })
	}
	_ = t.rounds(t.fewer(), func() {
		s, took := t.create(options{"templateID": templates.Docker})
		t.do(func() error {
			answer, err := r.shell(s, list)
			t.report.addTime(warm, took.total+answer)
			return err
		})
		t.shell(s, "sudo sh -c 'systemctl stop docker.socket docker containerd && echo 3 >/proc/sys/vm/drop_caches'")
		t.do(func() error {
			answer, err := r.shell(s, "sudo systemctl start docker && "+list)
			t.report.addTime(cold, answer)
			return err
		})
		t.kill(s)
	})
	t.report.compare(warm, cold)
	return t.err
}
