package memnet

import (
	"context"
	"net"
	"net/http"
	"testing"
)

func TestAConnectionOutlastsManyRequests(t *testing.T) {
	server := Serve(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }))
	defer server.Close()
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return server.Dial(ctx) }
	client := http.Client{Transport: &http.Transport{DialContext: dial}}
	for range 5000 {
		// The client would repeat a GET that failed.
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://server", nil)
		response, err := client.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		_ = response.Body.Close()
	}
}
