package httpapi

import (
	"net/http"

	"agentenv/internal/guest/envd"
	"agentenv/internal/service"
)

// archive answers as the agent's own route does, also for a sandbox that is not running.
func (h sandboxRoutes) archive(w http.ResponseWriter, r *http.Request, id string) error {
	files, err := h.Inspector.OfSandbox(r.Context(), id)
	if err != nil {
		return err
	}
	return sendArchive(w, r, files)
}

func (h templateRoutes) archive(w http.ResponseWriter, r *http.Request, reference string) error {
	files, err := h.Inspector.OfTemplate(r.Context(), caller(r), reference)
	if err != nil {
		return err
	}
	return sendArchive(w, r, files)
}

func sendArchive(w http.ResponseWriter, r *http.Request, files *service.Files) error {
	defer files.Close()
	resp, err := files.Agent.Processes().Archive(r.Context(), r.URL.Query().Get("path"), r.URL.Query().Get("username"))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		status := http.StatusBadRequest
		if resp.StatusCode == http.StatusNotFound {
			status = resp.StatusCode
		}
		return refuse(status, "%s", envd.RefusalOf(resp))
	}
	w.Header().Set("Content-Type", "application/x-tar")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set(envd.ArchiveSizeHeader, resp.Header.Get(envd.ArchiveSizeHeader))
	download(w, resp.Body)
	return nil
}
