package bucket

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestTheKeysOfARoleAreFetchedAgainWhenTheyExpire(t *testing.T) {
	var issued atomic.Int64
	role := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasSuffix(r.URL.Path, "/trainer") {
			_, _ = fmt.Fprint(w, "trainer") // the session's token, or the list of roles
			return
		}
		n := issued.Add(1) // only the first has expired
		_, _ = fmt.Fprintf(w, `{"Code": "Success", "AccessKeyId": "key%d", "SecretAccessKey": "secret", "Token": "token", "Expiration": %q}`,
			n, time.Now().Add(time.Duration(n-1)*time.Hour-time.Minute).Format(time.RFC3339))
	}))
	defer role.Close()
	var signed atomic.Value
	store := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		signed.Store(r.Header.Get("Authorization") + r.Header.Get("X-Amz-Security-Token"))
	}))
	defer store.Close()
	config := Config{URL: store.URL, Bucket: "test", Region: "here", Role: true, RoleEndpoint: role.URL}
	b, err := Open(config)
	for i := 0; i < 3 && err == nil; i++ {
		err = b.Put(t.Context(), "object", nil)
	}
	if got := fmt.Sprint(signed.Load()); err != nil || !strings.Contains(got, "Credential=key2/") || !strings.HasSuffix(got, "token") {
		t.Errorf("the last was signed with %q: %v", got, err)
	}
	role.Close()
	if b, _ = Open(config); b.Put(t.Context(), "object", nil) == nil {
		t.Error("without the role's keys it went on unsigned")
	}
}
