package httpapi

import (
	"net/http"

	"agentenv/internal/cluster"
)

// nodeRoutes are the routes on the nodes of a cluster.
type nodeRoutes struct{ cluster *Cluster }

func (h nodeRoutes) inCluster(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request, name string) error {
		if h.cluster == nil {
			return refuse(http.StatusNotFound, "this server is not in a cluster; its settings have no [cluster] section")
		}
		return next(w, r, name)
	}
}

func (h nodeRoutes) list(w http.ResponseWriter, _ *http.Request, _ string) error {
	return writeJSON(w, http.StatusOK, h.cluster.Nodes.List())
}

func (h nodeRoutes) drain(w http.ResponseWriter, r *http.Request, name string) error {
	node, err := h.cluster.Nodes.SetDraining(name, true)
	if err != nil {
		return err
	}
	if node.Self {
		return noContent(w, h.cluster.Drainer.Drain(r.Context()))
	}
	return noContent(w, h.cluster.Peers.Call(r.Context(), node, cluster.CallDrain, nil, nil))
}

func (h nodeRoutes) undrain(w http.ResponseWriter, _ *http.Request, name string) error {
	_, err := h.cluster.Nodes.SetDraining(name, false)
	return noContent(w, err)
}

func (h nodeRoutes) remove(w http.ResponseWriter, _ *http.Request, name string) error {
	return noContent(w, h.cluster.Nodes.Remove(name))
}
