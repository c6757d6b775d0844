package httpapi

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"agentenv/guest"
	"agentenv/sandbox"
)

// ingressOptions are the fields of "network" that concern traffic into a sandbox.
type ingressOptions struct {
	AllowPublicTraffic   *bool  `json:"allowPublicTraffic,omitempty"`
	ExposeLocalhostPorts *bool  `json:"exposeLocalhostPorts,omitempty"`
	MaskRequestHost      string `json:"maskRequestHost,omitempty"`
	HTTPSPorts           []int  `json:"httpsPorts,omitempty"`
}

var ingressFields = []string{"allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts"}

// networkOptions keeps every field, because one that we do not know may ask for a protection that we would not give.
type networkOptions struct {
	ingressOptions
	fields map[string]json.RawMessage
}

func (n *networkOptions) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, &n.fields); err != nil {
		return err
	}
	return json.Unmarshal(data, &n.ingressOptions)
}

// refuseAllBut refuses the first field that asks for something and is not among the known.
func refuseAllBut(fields map[string]json.RawMessage, known ...string) error {
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if given(fields[name]) && !slices.Contains(known, name) {
			return unsupported("network." + name[:min(len(name), 64)])
		}
	}
	return nil
}

func maskedHost(mask, port string) string { return strings.ReplaceAll(mask, "${PORT}", port) }

func (n *networkOptions) check() error {
	if len(n.MaskRequestHost) > 255 || !httpguts.ValidHostHeader(maskedHost(n.MaskRequestHost, "1")) {
		return badRequest("network.maskRequestHost must be a host name, in which ${PORT} stands for the port")
	}
	if len(n.HTTPSPorts) > 1024 || slices.ContainsFunc(n.HTTPSPorts, func(p int) bool { return p < 1 || p > 65535 || p == guest.EnvdPort }) {
		return badRequest("network.httpsPorts takes up to 1024 ports, and not the agent's, %d", guest.EnvdPort)
	}
	return refuseAllBut(n.fields, ingressFields...)
}

func (o ingressOptions) ingress() sandbox.Ingress {
	return sandbox.Ingress{
		Private: isFalse(o.AllowPublicTraffic), HideLoopback: isFalse(o.ExposeLocalhostPorts), MaskHost: o.MaskRequestHost, TLSPorts: o.HTTPSPorts,
	}
}

func describeIngress(i sandbox.Ingress) ingressOptions {
	return ingressOptions{new(!i.Private), new(!i.HideLoopback), i.MaskHost, i.TLSPorts}
}

// updateNetwork accepts only the one egress policy that there is.
func (a *API) updateNetwork(w http.ResponseWriter, r *http.Request, id string) error {
	fields, err := readJSON[map[string]json.RawMessage](w, r)
	if err != nil {
		return err
	}
	if string(fields["allow_internet_access"]) == "true" {
		delete(fields, "allow_internet_access")
	}
	if err := refuseAllBut(fields); err != nil {
		return err
	}
	_, err = a.Sandboxes.Get(id)
	return noContent(w, err)
}
