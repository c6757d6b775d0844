package pipe

import (
	"io"
	"net/http"
	"sync/atomic"
)

// Duplex is a request's body that may still be read while the answer is written, as a command's input and output overlap.
type Duplex struct {
	io.ReadCloser
	w     http.ResponseWriter
	ended atomic.Bool
}

// NewDuplex replaces the body of r.
func NewDuplex(w http.ResponseWriter, r *http.Request) *Duplex {
	d := &Duplex{ReadCloser: r.Body, w: w}
	if r.ContentLength == 0 || r.ProtoMajor > 1 {
		d.ended.Store(true)
		return d
	}
	_ = http.NewResponseController(w).EnableFullDuplex()
	r.Body = d
	return d
}

func (d *Duplex) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	if err == io.EOF {
		d.ended.Store(true)
	}
	return n, err
}

// BeforeAnswer must come before the answer. If a body ends after its handler has returned, net/http reads the connection
// twice at once and panics, so a connection on which that could happen is not used again.
func (d *Duplex) BeforeAnswer(status int) {
	if !d.ended.Load() && status != http.StatusSwitchingProtocols {
		d.w.Header().Set("Connection", "close")
	}
}
