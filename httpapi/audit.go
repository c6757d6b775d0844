package httpapi

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
)

// Refusals beyond these rates are only counted, so that they cannot crowd out the rest of the journal.
const refusalsPerSource, refusalsInAll, refusalBurst = 20, 200, 500

// secretLike matches a key or a token that has been put in a path by mistake.
var secretLike = regexp.MustCompile(`(?i)e2b_\w+|[0-9a-f]{40,}`)

func loggedPath(r *http.Request) string {
	return fmt.Sprintf("%.300s", secretLike.ReplaceAllString(r.URL.Path[:min(len(r.URL.Path), 1000)], "[hidden]"))
}

// auditor writes the audit log.
type auditor struct {
	log *slog.Logger
	// bySource and all bound the rate of refusals that are recorded, and unrecorded counts the rest.
	bySource, all limiters
	unrecorded    atomic.Int64
}

// record logs a change or a refusal. It leaves out queries, headers, bodies and messages, any of which can hold a secret.
func (a *auditor) record(r *http.Request, info *requestInfo) {
	kind, fields := "change", []any{}
	if info.refusal != nil {
		if !a.bySource.get(cmp.Or(info.who.KeyID, sourceOf(r)), refusalsPerSource, refusalBurst).Allow() || !a.all.get("", refusalsInAll, 2*refusalBurst).Allow() {
			a.unrecorded.Add(1)
			return
		}
		kind, fields = "refusal", []any{"status", info.refusal.Code}
	} else if r.Method == http.MethodGet || info.forwarded {
		return
	}
	if n := a.unrecorded.Swap(0); n > 0 {
		fields = append(fields, "refusals_left_out", n)
	}
	if info.made != nil {
		fields = append(fields, "made", strings.Join(info.made, ","))
	}
	remote := r.RemoteAddr
	if info.who.Local {
		remote = "local"
	}
	a.log.Info("audit", append([]any{
		"audit", kind, "team", info.who.Team, "key_id", info.who.KeyID, "remote", remote, "method", fmt.Sprintf("%.20s", r.Method), "path", loggedPath(r),
	}, fields...)...)
}
