package auth

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"agentenv/internal/ids"
)

const (
	// CodeLife is how long a sign-in code can be redeemed.
	CodeLife = 10 * time.Minute
	// SessionLife is how long a session lasts.
	SessionLife = 7 * 24 * time.Hour
	// maxSessions bounds the sessions and codes of one key. A new one ends the oldest.
	maxSessions = 64

	// SessionPrefix tells a session's token from an API key.
	SessionPrefix = "session_"
	codePrefix    = "code_"
)

// Sessions lets a browser act for an API key without having it. They are stored among the keys, so every node knows them:
// without a team, with the ID of their key as the name, and under a prefixed hash that no API key can have.
type Sessions struct{ Teams *Teams }

var errBadCode = fmt.Errorf("the link is %w: it works once, and for %.0f minutes; agentenv ui prints another", errNotValid, CodeLife.Minutes())

func (s Sessions) remove(stored string) error {
	return s.Teams.keys.Change(func() (string, *Key, error) { return stored, nil, nil })
}

// makeRoom deletes what no longer works, and the oldest of a key that is at its limit.
func (s Sessions) makeRoom(keyID string) (err error) {
	own := 0
	for _, k := range slices.Backward(s.Teams.Keys("")) {
		if k.Name == keyID {
			own++
		}
		if _, revoked := s.Teams.IdentifyByID(k.Name); revoked != nil || k.expired() || k.Name == keyID && own >= maxSessions {
			if stored, _ := s.Teams.find(k.ID); stored != "" {
				err = errors.Join(err, s.remove(stored))
			}
		}
	}
	return err
}

func (s Sessions) add(prefix, keyID string, life time.Duration) (secret string, err error) {
	secret, now := prefix+ids.Hex(20), time.Now().UTC()
	k := Key{ID: ids.New(), Name: keyID, CreatedAt: now, ExpiresAt: now.Add(life)}
	return secret, s.Teams.keys.Change(func() (string, *Key, error) { return prefix + hash(secret), &k, nil })
}

func (s Sessions) lookUp(prefix, secret string) (Caller, bool) {
	s.Teams.mu.RLock()
	k := s.Teams.byHash[prefix+hash(secret)]
	s.Teams.mu.RUnlock()
	who, err := s.Teams.IdentifyByID(k.Name)
	return who, err == nil && !k.expired()
}

// NewCode returns what signs in once as a key.
func (s Sessions) NewCode(keyID string) (string, error) {
	if _, err := s.Teams.IdentifyByID(keyID); err != nil {
		return "", fmt.Errorf("that key was %w", ErrNotFound)
	}
	if err := s.makeRoom(keyID); err != nil {
		return "", err
	}
	return s.add(codePrefix, keyID, CodeLife)
}

// Redeem uses up a code, and returns the token of a new session. IsNotValid is true of its error for a wrong code.
func (s Sessions) Redeem(code string) (who Caller, token string, err error) {
	if _, valid := s.lookUp(codePrefix, code); !valid { // before anything that a stranger could make costly
		return who, "", errBadCode
	}
	if err := s.Teams.keys.Change(func() (_ string, _ *Key, err error) {
		var valid bool
		if who, valid = s.lookUp(codePrefix, code); !valid {
			err = errBadCode
		}
		return codePrefix + hash(code), nil, err
	}); err != nil {
		return Caller{}, "", err
	}
	token, err = s.add(SessionPrefix, who.KeyID, SessionLife)
	return who, token, err
}

// IsNotValid reports whether an error is about a wrong key, code or token.
func IsNotValid(err error) bool { return errors.Is(err, errNotValid) }

// Identify returns whose key a session acts for.
func (s Sessions) Identify(token string) (Caller, error) {
	if who, valid := s.lookUp(SessionPrefix, token); valid {
		return who, nil
	}
	return Caller{}, fmt.Errorf("the session is %w: it has ended, or its key was revoked", errNotValid)
}

// End signs a session out.
func (s Sessions) End(token string) error { return s.remove(SessionPrefix + hash(token)) }
