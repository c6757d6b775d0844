package httpapi

import (
	"io"
	"net/http"
	"time"
)

// downloadStall is how long a client may leave a download unread.
const downloadStall = 5 * time.Minute

// patientWriter fails only when its client has stopped reading, however long the whole takes.
type patientWriter struct{ w http.ResponseWriter }

func (p patientWriter) Write(data []byte) (int, error) {
	_ = http.NewResponseController(p.w).SetWriteDeadline(time.Now().Add(downloadStall))
	return p.w.Write(data)
}

// download sends a body of any length. If that fails it breaks the connection, so that a part is not taken for the whole.
func download(w http.ResponseWriter, body io.Reader) {
	if _, err := io.Copy(patientWriter{w}, body); err != nil {
		panic(http.ErrAbortHandler)
	}
}
