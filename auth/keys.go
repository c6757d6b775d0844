// Package auth issues and checks API keys.
package auth

import (
	"crypto/sha256"
	"encoding/hex"
	"sync"
	"time"

	"agentenv/internal/ids"
	"agentenv/records"
)

// Key is what is stored of an API key, under its hash. The key itself never is.
type Key struct {
	// Hint is the key's last characters, by which its owner can recognise it.
	Hint      string    `json:"hint"`
	CreatedAt time.Time `json:"createdAt"`
}

// Keys is the set of valid API keys.
type Keys struct {
	table records.Table[Key]

	mu     sync.RWMutex
	byHash map[string]Key
}

// Table is where keys are recorded.
func Table(db *records.DB) records.Table[Key] { return records.NewTable[Key](db, "keys") }

// Open loads the keys.
func Open(db *records.DB) (*Keys, error) {
	k := &Keys{table: Table(db)}
	var err error
	k.byHash, err = k.table.All()
	return k, err
}

// hash needs no salt or stretching, since a key is 160 random bits.
func hash(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// Create returns a new key, in the form that older E2B clients insist on.
func (k *Keys) Create() (string, error) {
	secret := "e2b_" + ids.Hex(20)
	record := Key{Hint: secret[len(secret)-4:], CreatedAt: time.Now().UTC()}
	if err := k.table.Put(hash(secret), record); err != nil {
		return "", err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.byHash[hash(secret)] = record
	return secret, nil
}

// Valid reports whether secret is a key.
func (k *Keys) Valid(secret string) bool {
	k.mu.RLock()
	defer k.mu.RUnlock()
	_, ok := k.byHash[hash(secret)]
	return ok
}
