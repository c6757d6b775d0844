// Package fakes3 answers the calls to S3 that a bucket makes, from memory. It is for tests only.
package fakes3

import (
	"bytes"
	"encoding/xml"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/bucket"
)

// Server is an http.RoundTripper. The zero value is an empty store.
type Server struct {
	// Down makes every call fail.
	Down atomic.Bool
	// Puts counts the objects that have been written.
	Puts atomic.Int64
	// Objects has an Object for each path, which is a slash, the bucket's name, a slash and the key.
	Objects sync.Map
}

// Object is what has been stored.
type Object struct {
	Content []byte
	Written time.Time
}

// Open returns a bucket in the store.
func (s *Server) Open() (*bucket.Bucket, error) {
	return bucket.OpenOver(bucket.Config{URL: "http://s3.test", Bucket: "test", Region: "here"}, s)
}

// Count returns the number of objects.
func (s *Server) Count() (n int) {
	for range s.Objects.Range {
		n++
	}
	return n
}

// RoundTrip implements http.RoundTripper.
func (s *Server) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		defer r.Body.Close()
		body, _ = io.ReadAll(r.Body)
	}
	if s.Down.Load() {
		return nil, syscall.ECONNREFUSED
	}
	w := httptest.NewRecorder()
	w.Header().Set("ETag", `"0"`)
	stored, found := s.Objects.Load(r.URL.Path)
	switch {
	case r.Method == http.MethodPut:
		s.Objects.Store(r.URL.Path, Object{body, time.Now().UTC()})
		s.Puts.Add(1)
	case r.Method == http.MethodDelete:
		s.Objects.Delete(r.URL.Path)
		w.WriteHeader(http.StatusNoContent)
	case r.URL.Query().Has("list-type"):
		s.list(w, r.URL.Path, r.URL.Query().Get("prefix"))
	case found:
		http.ServeContent(w, r, "", stored.(Object).Written, bytes.NewReader(stored.(Object).Content))
	default:
		w.WriteHeader(http.StatusNotFound)
	}
	resp := w.Result()
	resp.Request = r
	return resp, nil
}

func (s *Server) list(w io.Writer, root, prefix string) {
	type item struct {
		Key          string
		LastModified time.Time
	}
	var result struct {
		XMLName  xml.Name `xml:"ListBucketResult"`
		Contents []item
	}
	for path, stored := range s.Objects.Range {
		if key := strings.TrimPrefix(path.(string), root); strings.HasPrefix(key, prefix) {
			result.Contents = append(result.Contents, item{key, stored.(Object).Written})
		}
	}
	_ = xml.NewEncoder(w).Encode(result)
}
