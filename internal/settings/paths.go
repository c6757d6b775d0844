package settings

import (
	"crypto/sha256"
	"encoding/hex"
	"path/filepath"
)

// The defaults that the packaged units have too.
const (
	DefaultListen  = "127.0.0.1:8000"
	DefaultDataDir = "/var/lib/agentenv"
	DefaultRunDir  = "/run/agentenv"
)

func instanceOf(dataDir string) string {
	dir := filepath.Clean(dataDir)
	if dir == DefaultDataDir {
		return ""
	}
	sum := sha256.Sum256([]byte(dir))
	return "-" + hex.EncodeToString(sum[:4])
}

// ServiceName is the name of a helper's unit, without ".service".
func (s *Settings) ServiceName(role string) string { return "agentenv-" + role + s.Instance }

// Data is a path in the data folder, which holds all that lasts.
func (s *Settings) Data(elem ...string) string {
	return filepath.Join(append([]string{s.DataDir}, elem...)...)
}

// Run is a path in the folder of sockets, mounts and slots.
func (s *Settings) Run(name string) string { return filepath.Join(s.RunDir, name) }

// Socket is where the process with a role listens.
func (s *Settings) Socket(role string) string {
	if role == "images" || role == "broker" { // in a folder that their callers keep open, since those users cannot enter RunDir
		return filepath.Join(s.RunDir, "shared", role+".sock")
	}
	return s.Run(role + ".sock")
}
