package httpapi

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"agentenv/internal/auth"
)

// Refusals beyond these rates are only counted, so that they cannot crowd out the rest of the journal.
const refusalsPerSource, refusalsInAll, refusalBurst = 20, 200, 500

// visit is what is known of a request, for its handler and its audit record.
type visit struct {
	who     auth.Caller
	made    []string
	refusal *Error
	// hops counts the nodes that it has come through. passed is set once another has answered it, and so recorded it.
	hops   int
	passed bool
}

type visitKey struct{}

func withVisit(r *http.Request) (*http.Request, *visit) {
	known, _ := r.Context().Value(viaKey{}).(via)
	v := &visit{who: *cmp.Or(known.Who, new(auth.Caller)), hops: known.Hops}
	return r.WithContext(context.WithValue(r.Context(), visitKey{}, v)), v
}

func visitOf(ctx context.Context) *visit {
	if v, ok := ctx.Value(visitKey{}).(*visit); ok {
		return v
	}
	return new(visit)
}

func caller(r *http.Request) auth.Caller { return visitOf(r.Context()).who }

// made adds to the audit record what a request has made, which its path cannot say.
func made(r *http.Request, ids ...string) {
	v := visitOf(r.Context())
	v.made = append(v.made, ids...)
}

// secretLike matches a key or a token that has been put in a path by mistake.
var secretLike = regexp.MustCompile(`(?i)e2b_\w+|[0-9a-f]{40,}`)

func loggedPath(r *http.Request) string {
	return fmt.Sprintf("%.300s", secretLike.ReplaceAllString(r.URL.Path[:min(len(r.URL.Path), 1000)], "[hidden]"))
}

// audit records a change or a refusal. It leaves out queries, headers, bodies and messages, any of which can hold a secret.
func (a *API) audit(r *http.Request, v *visit) {
	kind, fields := "change", []any{}
	if v.refusal != nil {
		if !a.refusals.get(cmp.Or(v.who.KeyID, sourceOf(r)), refusalsPerSource, refusalBurst).Allow() || !a.rates.get("/refusals", refusalsInAll, 2*refusalBurst).Allow() {
			a.unrecorded.Add(1)
			return
		}
		kind, fields = "refusal", []any{"status", v.refusal.Code}
	} else if r.Method == http.MethodGet || v.passed {
		return
	}
	if n := a.unrecorded.Swap(0); n > 0 {
		fields = append(fields, "refusals_left_out", n)
	}
	if v.made != nil {
		fields = append(fields, "made", strings.Join(v.made, ","))
	}
	remote := r.RemoteAddr
	if v.who.Local {
		remote = "local"
	}
	a.Audit.Info("audit", append([]any{
		"audit", kind, "team", v.who.Team, "key_id", v.who.KeyID, "remote", remote, "method", fmt.Sprintf("%.20s", r.Method), "path", loggedPath(r),
	}, fields...)...)
}
