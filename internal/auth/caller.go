// Package auth has the teams, their keys and quotas, and who may do what.
package auth

import (
	"errors"
	"slices"
)

const (
	// DefaultTeam is the operator's, and always exists.
	DefaultTeam = "default"
	// SharedTeam has no keys. Every team can use its templates.
	SharedTeam = "shared"
)

// The failures that callers tell apart.
var (
	ErrInvalid   = errors.New("invalid")
	ErrNotFound  = errors.New("not found")
	ErrExists    = errors.New("exists already")
	ErrForbidden = errors.New("not allowed")

	errNotValid = errors.New("not valid")
)

// Role is what a key may do within its team.
type Role string

// Each role may do what those before it may.
const (
	ReadOnly Role = "read-only"
	Member   Role = "member"
	Admin    Role = "admin"
)

var roles = []Role{ReadOnly, Member, Admin}

// Caller is whom a request is from.
type Caller struct {
	Team, KeyID string
	Role        Role
	// Local is set on the host's own socket, which sees every team.
	Local bool
}

// Root is the caller on the local socket.
var Root = Caller{Team: DefaultTeam, Role: Admin, Local: true}

// Is reports whether the caller has at least a role.
func (c Caller) Is(role Role) bool { return slices.Index(roles, c.Role) >= slices.Index(roles, role) }

// Operator reports whether the caller manages teams, quotas and shared templates.
func (c Caller) Operator() bool { return c.Team == DefaultTeam && c.Role == Admin }

// Owns reports whether what belongs to a team is the caller's to see and change.
func (c Caller) Owns(team string) bool {
	return c.Local || c.Team == team || team == SharedTeam && c.Operator()
}
