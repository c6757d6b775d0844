package httpapi

import (
	"io"
	"net/http"
	"sync/atomic"
)

// duplex is a request's body that may still be read while the answer is written, as a command's input and output overlap.
type duplex struct {
	io.ReadCloser
	w     http.ResponseWriter
	ended atomic.Bool
}

// newDuplex replaces the body of r.
func newDuplex(w http.ResponseWriter, r *http.Request) *duplex {
	d := &duplex{ReadCloser: r.Body, w: w}
	if r.ContentLength == 0 || r.ProtoMajor > 1 {
		d.ended.Store(true)
		return d
	}
	_ = http.NewResponseController(w).EnableFullDuplex()
	r.Body = d
	return d
}

func (d *duplex) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	if err == io.EOF {
		d.ended.Store(true)
	}
	return n, err
}

// beforeAnswer must come before the answer. If a body ends after its handler has returned, net/http reads the connection
// twice at once and panics, so a connection on which that could happen is not used again.
func (d *duplex) beforeAnswer(status int) {
	if !d.ended.Load() && status != http.StatusSwitchingProtocols {
		d.w.Header().Set("Connection", "close")
	}
}
