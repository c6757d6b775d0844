package httpapi

import (
	"io"
	"net/http"

	"agentenv/snapshots"
	"agentenv/vmunit"
)

// The routes that only the local socket has.
const (
	AdminStatus    = "/admin/v1/status"
	AdminKernel    = "/admin/v1/kernel"
	AdminPull      = "/admin/v1/pull"
	AdminImport    = "/admin/v1/import"
	AdminCache     = "/admin/v1/cache"
	AdminPins      = "/admin/v1/cache/pins"
	AdminRecords   = "/admin/v1/records"
	AdminForget    = "/admin/v1/forget"
	AdminPools     = "/admin/v1/pools"
	AdminSnapshot  = "/admin/v1/snapshot"
	AdminVMM       = "/admin/v1/vmm"
	AdminInterrupt = "/admin/v1/interrupt"
	AdminAlive     = "/admin/v1/alive"
)

// Status describes a running server.
type Status struct {
	PID int `json:"pid"`
	// Release is the API service's, and StoreRelease the store's, which an upgrade leaves running.
	Release      string `json:"release"`
	StoreRelease string `json:"storeRelease"`
	// Listen is the address of the public API, or empty if it has none.
	Listen string `json:"listen"`
	// Domain is set if that speaks TLS.
	Domain string          `json:"domain,omitempty"`
	VMM    vmunit.Identity `json:"vmm"`
	// VMMError says why no VM can start, if none can.
	VMMError   string `json:"vmmError,omitempty"`
	Supervisor string `json:"supervisor"`
	SetUp      bool   `json:"setUp"`
	Running    int    `json:"running"`
	Paused     int    `json:"paused"`
	// Warming counts the paused sandboxes that are being readied for their resume.
	Warming int `json:"warming"`
	// Pools is how many restored VMs are wanted of each template, and Standby how many there are in all.
	Pools   map[string]int  `json:"pools,omitempty"`
	Standby int             `json:"standby"`
	Slots   vmunit.Usage    `json:"slots"`
	Store   snapshots.Stats `json:"store"`
}

// adminRoutes are the operator's routes on this host.
type adminRoutes struct{ *Config }

func (h adminRoutes) routes() []route {
	return []route{
		{http.MethodGet, AdminStatus, func(w http.ResponseWriter, r *http.Request, _ string) error {
			status, err := h.Host.Status(r.Context())
			if err != nil {
				return err
			}
			return writeJSON(w, http.StatusOK, status)
		}},
		{http.MethodPost, AdminKernel, func(w http.ResponseWriter, r *http.Request, _ string) error {
			defer drain(r)
			return noContent(w, h.Kernels.Install(r.Context(), r.URL.Query().Get("id"), r.Body))
		}},
		{http.MethodPost, AdminPull, h.pullRemote},
		{http.MethodPost, AdminImport, h.pullLocal},
		{http.MethodGet, AdminCache, h.cacheUsage},
		{http.MethodDelete, AdminCache, h.clearCache},
		{http.MethodPost, AdminPins, h.pin},
		{http.MethodDelete, AdminPins, h.unpin},
		{http.MethodGet, AdminRecords, func(w http.ResponseWriter, _ *http.Request, _ string) error {
			if _, err := h.Records.WriteTo(w); err != nil {
				panic(http.ErrAbortHandler) // so that a part is not taken for the whole
			}
			return nil
		}},
		{http.MethodPost, AdminForget, func(w http.ResponseWriter, r *http.Request, _ string) error {
			damaged, err := readJSON[[]string](w, r)
			if err != nil {
				return err
			}
			return noContent(w, h.Templates.Repair(r.Context(), damaged))
		}},
		{http.MethodGet, AdminSnapshot, func(w http.ResponseWriter, r *http.Request, _ string) error {
			snapshot, err := h.Templates.SnapshotOf(r.Context(), caller(r), r.URL.Query().Get("template"))
			if err != nil {
				return err
			}
			return writeJSON(w, http.StatusOK, snapshot)
		}},
		{http.MethodPut, AdminPools, func(w http.ResponseWriter, r *http.Request, _ string) error {
			sizes, err := readJSON[map[string]int](w, r)
			if err == nil {
				h.Pools.SetSizes(sizes)
			}
			return noContent(w, err)
		}},
		{http.MethodPost, AdminVMM, func(w http.ResponseWriter, r *http.Request, _ string) error {
			return noContent(w, h.Host.ProbeVMM(r.Context()))
		}},
		{http.MethodPost, AdminInterrupt, func(w http.ResponseWriter, r *http.Request, _ string) error {
			return noContent(w, h.Bulk.Interrupt(r.Context()))
		}},
		{http.MethodDelete, AdminInterrupt, func(w http.ResponseWriter, r *http.Request, _ string) error {
			return noContent(w, h.Bulk.ResumeInterrupted(r.Context()))
		}},
		{http.MethodGet, AdminAlive, func(w http.ResponseWriter, _ *http.Request, _ string) error {
			summary, err := h.Host.Alive()
			if err != nil {
				return err
			}
			return writeJSON(w, http.StatusOK, summary)
		}},
	}
}

func (h adminRoutes) metrics(w http.ResponseWriter, r *http.Request, _ string) error {
	h.Host.Metrics().ServeHTTP(w, r)
	return nil
}

func (h adminRoutes) collect(w http.ResponseWriter, r *http.Request, _ string) error {
	return noContent(w, h.Collect(r.Context()))
}

// drain lets an uploader finish, since one that is cut off reports its failed write instead of our answer.
func drain(r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }
