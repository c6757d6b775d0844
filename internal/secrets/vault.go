package secrets

import (
	"crypto/cipher"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"

	"agentenv/internal/certs"
	"agentenv/internal/durable"
	"agentenv/internal/ids"
	"agentenv/internal/records"
)

const (
	keyringVersion = 1
	// currentKey is the record of the keyring in use. The others came with hosts that joined a cluster, and are kept under their IDs.
	currentKey = "current"
)

// ErrNoKey means that this host lacks the master key.
var ErrNoKey = errors.New("no master key")

// Keyring is the stored form of a server's or a cluster's keys. Only this is sealed by the master key, so that a new master key changes nothing else.
type Keyring struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	Sealed  []byte `json:"sealed"`
}

// KeyringTable is where a host on its own has its keyring.
func KeyringTable(db *records.DB) records.Table[Keyring] {
	return records.NewTable[Keyring](db, "keyrings")
}

// keyMaterial is what a Keyring seals.
type keyMaterial struct {
	Data    []byte `json:"data"`
	CA      []byte `json:"ca"`
	Signing []byte `json:"signing"`
}

// keys is a keyring in use.
type keys struct {
	id      string
	data    cipher.AEAD
	ca      *certs.GuestCA
	signing *ecdsa.PrivateKey
}

// Vault has the keys that seal values, sign for header rules and sign identity tokens. It makes them at first use.
type Vault struct {
	master MasterKeys
	keeper records.Keeper[Keyring]

	mu     sync.Mutex
	stored map[string]Keyring
	opened map[string]*keys // by ID
}

// OpenVault reads no master key yet, so that sandboxes without secrets run even if that is missing.
func OpenVault(keeper records.Keeper[Keyring], master MasterKeys) (*Vault, error) {
	v := ReadOnlyVault(map[string]Keyring{}, master)
	v.keeper = keeper
	return v, keeper.Follow(func(key string, now *Keyring) {
		v.mu.Lock()
		defer v.mu.Unlock()
		delete(v.stored, key)
		if now != nil {
			v.stored[key] = *now
		}
	})
}

func (v *Vault) all() map[string]Keyring {
	v.mu.Lock()
	defer v.mu.Unlock()
	return maps.Clone(v.stored)
}

// unseal returns a keyring's content, and whether the first master key has opened it.
func (m MasterKeys) unseal(k Keyring) (content []byte, byFirst bool, err error) {
	if err := durable.CheckVersion("the keyring", k.Version, keyringVersion); err != nil {
		return nil, false, err
	}
	masters, err := m.read()
	if err != nil {
		return nil, false, err
	}
	for i, master := range masters {
		if content, err := master.Open(nil, nil, k.Sealed, []byte(k.ID)); err == nil {
			return content, i == 0, nil
		}
	}
	return nil, false, fmt.Errorf("%w of this host opens the keyring of the secrets; put the key that sealed it into secrets.key_file", ErrNoKey)
}

// ReadOnlyVault returns a vault that can only unseal.
func ReadOnlyVault(keyrings map[string]Keyring, master MasterKeys) *Vault {
	return &Vault{master: master, stored: keyrings, opened: map[string]*keys{}}
}

func (m MasterKeys) seal(id string, content []byte) (*Keyring, error) {
	master, err := m.sealer()
	if err != nil {
		return nil, err
	}
	return &Keyring{keyringVersion, id, master.Seal(nil, nil, content, []byte(id))}, nil
}

func (v *Vault) open(k Keyring) (*keys, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if opened := v.opened[k.ID]; opened != nil {
		return opened, nil
	}
	content, _, err := v.master.unseal(k)
	if err != nil {
		return nil, err
	}
	var material keyMaterial
	if err := json.Unmarshal(content, &material); err != nil {
		return nil, err
	}
	ca, caErr := certs.ParseGuestCA(material.CA)
	signing, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), material.Signing)
	if err := errors.Join(caErr, err); err != nil {
		return nil, err
	}
	v.opened[k.ID] = &keys{k.ID, newAEAD([32]byte(material.Data)), ca, signing}
	return v.opened[k.ID], nil
}

func (m MasterKeys) newKeyring() (*Keyring, error) {
	signing, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	raw, rawErr := signing.Bytes()
	ca, err := certs.NewGuestCA()
	if err := errors.Join(rawErr, err); err != nil {
		return nil, err
	}
	material := keyMaterial{make([]byte, 32), ca, raw}
	_, _ = rand.Read(material.Data) // never fails
	content, _ := json.Marshal(material)
	return m.seal(ids.New(), content)
}

var errUnchanged = errors.New("nothing to change")

func (v *Vault) change(edit func() (string, *Keyring, error)) error {
	if err := v.keeper.Change(edit); !errors.Is(err, errUnchanged) {
		return err
	}
	return nil
}

func (v *Vault) current() (*keys, error) {
	if k, found := v.all()[currentKey]; found {
		return v.open(k)
	}
	if err := v.change(func() (string, *Keyring, error) {
		if _, found := v.all()[currentKey]; found {
			return "", nil, errUnchanged
		}
		k, err := v.master.newKeyring()
		return currentKey, k, err
	}); err != nil {
		return nil, err
	}
	return v.open(v.all()[currentKey])
}

// Reseal puts the keyrings that another master key has sealed under the first one.
func (v *Vault) Reseal() (err error) {
	if _, err := v.master.read(); err != nil {
		return err
	}
	for key, k := range v.all() {
		content, byFirst, failed := v.master.unseal(k)
		if failed == nil && !byFirst && v.master.canSeal() {
			failed = v.change(func() (string, *Keyring, error) {
				resealed, err := v.master.seal(k.ID, content)
				return key, resealed, err
			})
		}
		err = errors.Join(err, failed)
	}
	return err
}

// MergeFrom moves the keyring of a host that joins a cluster into the cluster, so that what it has sealed still opens.
func (v *Vault) MergeFrom(db *records.DB) error {
	return records.Drain(KeyringTable(db), func(_ string, own Keyring) error {
		return v.change(func() (string, *Keyring, error) {
			if current, found := v.all()[currentKey]; found && current.ID != own.ID || !v.master.canSeal() {
				return own.ID, &own, nil
			}
			return currentKey, &own, nil
		})
	})
}

// Seal encrypts a value. It can be opened only for the same owner.
func (v *Vault) Seal(owner, value string) (string, error) {
	k, err := v.current()
	if err != nil {
		return "", err
	}
	return k.id + ":" + base64.RawStdEncoding.EncodeToString(k.data.Seal(nil, nil, []byte(value), []byte(owner))), nil
}

// Unseal undoes Seal.
func (v *Vault) Unseal(owner, sealed string) (string, error) {
	id, text, _ := strings.Cut(sealed, ":")
	for _, stored := range v.all() {
		if stored.ID != id {
			continue
		}
		k, err := v.open(stored)
		if err != nil {
			return "", err
		}
		raw, _ := base64.RawStdEncoding.DecodeString(text) // a damaged one does not open
		value, err := k.data.Open(nil, nil, raw, []byte(owner))
		return string(value), err
	}
	return "", errors.New("the keyring that sealed it is gone")
}

// CA returns the one that guests with header rules trust.
func (v *Vault) CA() (*certs.GuestCA, error) {
	k, err := v.current()
	if err != nil {
		return nil, err
	}
	return k.ca, nil
}
