package httpapi

import (
	"net/http"

	"agentenv/internal/auth"
	"agentenv/internal/service"
)

func needs(allowed func(auth.Caller) bool, whom string, next handler) handler {
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		if who := caller(r); !allowed(who) {
			return refuse(http.StatusForbidden, "this takes %s, and yours is %s in the team %s", whom, who.Role, who.Team)
		}
		return next(w, r, name)
	}
}

func needsRole(role auth.Role, next handler) handler {
	return needs(func(who auth.Caller) bool { return who.Is(role) }, "a key with the role "+string(role), next)
}

func needsOperator(next handler) handler {
	return needs(auth.Caller.Operator, "an admin key of the team "+auth.DefaultTeam, next)
}

func needsDefaultTeam(next handler) handler {
	return needs(func(who auth.Caller) bool { return who.Team == auth.DefaultTeam }, "a key of the team "+auth.DefaultTeam, next)
}

// needsOwnSandbox answers for another team's sandbox as if it did not exist, which is left to missing.
func needsOwnSandbox(directory service.Directory, next, missing handler) handler {
	return func(w http.ResponseWriter, r *http.Request, id string) error {
		if s, _ := directory.Get(id); s.Team == "" || !caller(r).Owns(s.Team) {
			return missing(w, r, id)
		}
		return next(w, r, id)
	}
}
