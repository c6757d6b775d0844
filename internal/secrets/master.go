package secrets

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"agentenv/internal/durable"
	"agentenv/internal/ids"
)

// OwnKeyFile is the master key that a host on its own makes in its data folder. Its name starts with the format's version.
const OwnKeyFile = "1-secrets.key"

const minKeyLength = 32

func newAEAD(key [32]byte) cipher.AEAD {
	block, _ := aes.NewCipher(key[:]) // these fail only for another size of key, or another cipher
	aead, _ := cipher.NewGCMWithRandomNonce(block)
	return aead
}

// readKeys takes a file with a key on each line.
func readKeys(path string) (keys []cipher.AEAD, err error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the master key: %w", err)
	}
	for i, line := range strings.Split(strings.TrimPrefix(string(content), "\ufeff"), "\n") {
		switch line = strings.TrimSpace(line); {
		case line == "" || strings.HasPrefix(line, "#"):
		case len(line) < minKeyLength:
			return nil, fmt.Errorf("%s, line %d: a key must have at least %d random characters; openssl rand -hex 32 makes one", path, i+1, minKeyLength)
		default:
			keys = append(keys, newAEAD(sha256.Sum256([]byte(line))))
		}
	}
	if keys == nil {
		return nil, fmt.Errorf("%s has no key; openssl rand -hex 32 makes one", path)
	}
	return keys, nil
}

// MasterKeys says where the keys are that seal the keyrings.
type MasterKeys struct {
	// File is the operator's, if there is one. Its first key seals, and the others only open.
	File string
	// OwnFile is used without that. It can still open afterwards, so that a host can move from one to the other.
	OwnFile string
	// InCluster rules OwnFile out for sealing, since the other nodes lack it.
	InCluster bool
}

func (m MasterKeys) read() (keys []cipher.AEAD, err error) {
	if m.File != "" {
		if keys, err = readKeys(m.File); err != nil {
			return nil, err
		}
	}
	own, err := readKeys(m.OwnFile)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return append(keys, own...), err
}

func (m MasterKeys) canSeal() bool { return m.File != "" || !m.InCluster }

// sealer returns the key that seals, and makes the host's own if need be.
func (m MasterKeys) sealer() (cipher.AEAD, error) {
	if !m.canSeal() {
		return nil, fmt.Errorf("%w: in a cluster, secrets, header rules, iam and a proxy's password need secrets.key_file, with the same key on every node", ErrNoKey)
	}
	keys, err := m.read()
	if err == nil && keys == nil {
		if err = durable.WriteFile(m.OwnFile, []byte(ids.Hex(32)+"\n"), 0o600); err == nil {
			keys, err = m.read()
		}
	}
	if err != nil {
		return nil, err
	}
	return keys[0], nil
}
