package settings

import (
	"encoding/json"
	"os"
	"path/filepath"

	"agentenv/internal/durable"
)

const savedFile = "settings.json"

// Save notes the settings that a server runs with, for Saved.
func (s *Settings) Save() error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return durable.WriteFile(s.Run(savedFile), data, 0o600)
}

// Saved returns the settings with which the last server in runDir started. The file may have been changed, or broken, since.
func Saved(runDir string) (Settings, error) {
	s := defaults()
	data, err := os.ReadFile(filepath.Join(runDir, savedFile))
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	return s, err
}
