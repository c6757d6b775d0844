package httpapi

import (
	"net/http"

	"agentenv/internal/cluster"
)

func (a *API) inCluster(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		if a.Cluster == nil {
			return refuse(http.StatusNotFound, "this server is not in a cluster; its settings have no [cluster] section")
		}
		return next(w, r, name)
	}
}

func (a *API) listNodes(w http.ResponseWriter, _ *http.Request, _ string) error {
	return writeJSON(w, http.StatusOK, a.Cluster.Nodes())
}

func (a *API) drainNode(w http.ResponseWriter, r *http.Request, name string) error {
	node, err := a.Cluster.SetDraining(name, true)
	if err != nil {
		return err
	} else if node.Self {
		return noContent(w, a.Cluster.Drain(r.Context()))
	}
	return noContent(w, a.Cluster.Call(r.Context(), node, cluster.CallDrain, nil, nil))
}

func (a *API) undrainNode(w http.ResponseWriter, _ *http.Request, name string) error {
	_, err := a.Cluster.SetDraining(name, false)
	return noContent(w, err)
}

func (a *API) removeNode(w http.ResponseWriter, _ *http.Request, name string) error {
	err := a.Cluster.Remove(name)
	if err == nil {
		err = a.Cluster.Tidy()
	}
	return noContent(w, err)
}
