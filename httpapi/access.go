package httpapi

import (
	"net/http"

	"agentenv/internal/auth"
	"agentenv/internal/sandbox"
)

func only(allowed func(auth.Caller) bool, whom string, next handler) handler {
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		if who := caller(r); !allowed(who) {
			return refuse(http.StatusForbidden, "this takes %s, and yours is %s in the team %s", whom, who.Role, who.Team)
		}
		return next(w, r, name)
	}
}

func needs(role auth.Role, next handler) handler {
	return only(func(who auth.Caller) bool { return who.Is(role) }, "a key with the role "+string(role), next)
}

func forOperator(next handler) handler {
	return only(auth.Caller.Operator, "an admin key of the team "+auth.DefaultTeam, next)
}

func ofTheHost(next handler) handler {
	return only(func(who auth.Caller) bool { return who.Team == auth.DefaultTeam }, "a key of the team "+auth.DefaultTeam, next)
}

func (a *API) ofOwnSandbox(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request, id string) error {
		if team := a.directory.TeamOf(id); team == "" || !caller(r).Owns(team) {
			return sandbox.NoSandbox(id)
		}
		return next(w, r, id)
	}
}
