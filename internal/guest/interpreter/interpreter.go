// Package interpreter has the server that the code interpreter's SDKs talk to, which runs in a guest in front of Jupyter kernels.
package interpreter

import (
	"archive/tar"
	"bytes"
	"embed"
	"errors"
)

// What its template is built with.
const (
	Port      = 49999
	MemoryMiB = 1024
	// Source is the archive's one folder, and Dir where that goes.
	Source = "agentenv_interpreter"
	Dir    = "/opt/agentenv/" + Source
	Start  = Dir + "/start.sh"
	Ready  = "until (: </dev/tcp/127.0.0.1/49999) 2>/dev/null; do sleep 1; done"
)

//go:embed agentenv_interpreter/*.py agentenv_interpreter/*.sh agentenv_interpreter/*.cjs
var files embed.FS

// Archive returns the server's files as a tar.
func Archive() ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	err := errors.Join(w.AddFS(files), w.Close())
	return archive.Bytes(), err
}
