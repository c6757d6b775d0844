package settings

import (
	"crypto/sha256"
	"encoding/hex"
	"path/filepath"
)

const defaultDataDir = "/var/lib/agentenv"

// instance tells the sockets and units of a server with a data folder of its own from those of the usual one.
func (s *Settings) instance() string {
	dir := filepath.Clean(s.DataDir)
	if dir == defaultDataDir {
		return ""
	}
	sum := sha256.Sum256([]byte(dir))
	return "-" + hex.EncodeToString(sum[:4])
}

// ServiceName is the name of a helper's unit, without ".service".
func (s *Settings) ServiceName(role string) string { return "agentenv-" + role + s.instance() }

// Data is a path in the data folder, which holds all that lasts.
func (s *Settings) Data(elem ...string) string {
	return filepath.Join(append([]string{s.DataDir}, elem...)...)
}

// Run is a path in the folder of sockets, mounts and slots.
func (s *Settings) Run(name string) string { return filepath.Join(s.RunDir, name) }

// Socket is where the process with a role listens: "admin", "store" or "images".
func (s *Settings) Socket(role string) string { return s.Run(role + ".sock") }
