package httpapi

import (
	"cmp"
	"context"
	"net/http"

	"agentenv/internal/auth"
)

// requestInfo is what is known of a request, for its handler and its audit record.
type requestInfo struct {
	who     auth.Caller
	made    []string
	refusal *Error
	// hops counts the nodes that it has come through. forwarded is set once another has answered it, and so recorded it.
	hops      int
	forwarded bool
}

type requestInfoKey struct{}

func withRequestInfo(r *http.Request) (*http.Request, *requestInfo) {
	known, _ := r.Context().Value(viaKey{}).(via)
	info := &requestInfo{who: *cmp.Or(known.Who, new(auth.Caller)), hops: known.Hops}
	return r.WithContext(context.WithValue(r.Context(), requestInfoKey{}, info)), info
}

func infoOf(ctx context.Context) *requestInfo {
	if info, ok := ctx.Value(requestInfoKey{}).(*requestInfo); ok {
		return info
	}
	return new(requestInfo)
}

func caller(r *http.Request) auth.Caller { return infoOf(r.Context()).who }

// noteCreated adds to the audit record what a request has made, which its path cannot say.
func noteCreated(r *http.Request, ids ...string) {
	info := infoOf(r.Context())
	info.made = append(info.made, ids...)
}
