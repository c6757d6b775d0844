package httpapi

import (
	"context"
	"encoding/json"
	"io"
	"mime/multipart"
	"net/http"
	"sync"
	"time"

	"agentenv/internal/service"
)

// The parts of an export, in their order. The base comes last, so that a client which has it already can hang up.
const (
	// ExportHead is a service.Export as JSON.
	ExportHead = "head"
	ExportTop  = "top"
	// ExportBase comes once for each layer, the lowest first.
	ExportBase = "base"
	// ExportError follows a part that is not whole, and says why.
	ExportError = "error"
	// ExportEnd follows the last layer.
	ExportEnd = "end"
)

// exportLimit bounds an export, which a guest could otherwise keep going for ever.
const exportLimit = 6 * time.Hour

func (h sandboxRoutes) export(w http.ResponseWriter, r *http.Request, id string) error {
	files, err := h.Inspector.OfStillSandbox(r.Context(), id)
	if err != nil {
		return err
	}
	return sendExport(w, r, h.Inspector, files)
}

func (h templateRoutes) export(w http.ResponseWriter, r *http.Request, reference string) error {
	files, err := h.Inspector.OfTemplate(r.Context(), caller(r), reference)
	if err != nil {
		return err
	}
	return sendExport(w, r, h.Inspector, files)
}

func sendExport(w http.ResponseWriter, r *http.Request, inspector *service.Inspector, files *service.Files) error {
	endGuest := sync.OnceFunc(files.Close)
	defer endGuest()
	ctx, cancel := context.WithTimeout(r.Context(), exportLimit)
	defer cancel()
	export, err := inspector.Export(ctx, files)
	if err != nil {
		return err
	}
	defer export.Close()
	parts := multipart.NewWriter(patientWriter{w})
	w.Header().Set("Content-Type", parts.FormDataContentType())
	w.Header().Set("X-Content-Type-Options", "nosniff")
	send := func(name string, write func(io.Writer) error) {
		var part io.Writer
		if err == nil {
			part, err = parts.CreateFormField(name)
		}
		if err == nil {
			err = write(part)
		}
	}
	send(ExportHead, func(w io.Writer) error { return json.NewEncoder(w).Encode(export) })
	send(ExportTop, export.WriteTop)
	endGuest()
	for n := range export.Base {
		send(ExportBase, func(w io.Writer) error { return export.WriteBase(ctx, w, n) })
	}
	// If these fail, the client has gone.
	if err != nil {
		_ = parts.WriteField(ExportError, err.Error())
	} else {
		_ = parts.WriteField(ExportEnd, "")
	}
	_ = parts.Close()
	return nil
}
