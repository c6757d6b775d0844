package httpapi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"syscall"

	"agentenv/internal/admission"
	"agentenv/internal/auth"
	"agentenv/internal/build"
	"agentenv/internal/cluster"
	"agentenv/internal/cluster/membership"
	"agentenv/internal/engine"
	"agentenv/internal/guest"
	"agentenv/internal/localrpc"
	"agentenv/internal/sandbox"
	"agentenv/internal/secrets"
	"agentenv/internal/service"
	"agentenv/internal/templates"
)

// Error is E2B's error shape. The JS client goes by the code in the body, not by the status.
type Error struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	// Reason is set for the few errors that a client tells apart by more than the status.
	Reason string `json:"error_code,omitempty"`
}

func (e *Error) Error() string { return e.Message }

func refuse(status int, format string, args ...any) *Error {
	return &Error{Code: status, Message: fmt.Sprintf(format, args...)}
}

func badRequest(format string, args ...any) *Error {
	return refuse(http.StatusBadRequest, format, args...)
}

// clientLeft is nginx's status for a request that its client gave up on. Nobody receives it.
const clientLeft = 499

// toError is the one place where failures get their statuses.
func toError(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	if e, ok := errors.AsType[*cluster.Refusal](err); ok {
		return (*Error)(e)
	}
	if _, ok := errors.AsType[*sandbox.StateError](err); ok {
		return refuse(http.StatusConflict, "%v", err)
	}
	if errors.Is(err, sandbox.ErrPausedUnresponsive) {
		return &Error{http.StatusConflict, err.Error(), "sandbox_snapshot_guest_agent_unresponsive"}
	}
	if e, ok := errors.AsType[*templates.SizeError](err); ok {
		return &Error{http.StatusBadRequest, err.Error(), e.Code}
	}
	for _, kind := range []struct {
		cause  error
		status int
	}{
		{sandbox.ErrNotFound, http.StatusNotFound},
		{auth.ErrNotFound, http.StatusNotFound},
		{auth.ErrInvalid, http.StatusBadRequest},
		{auth.ErrExists, http.StatusConflict},
		{auth.ErrForbidden, http.StatusForbidden},
		{admission.ErrQuota, http.StatusForbidden},
		{admission.ErrFull, http.StatusTooManyRequests},
		{engine.ErrIncompatible, http.StatusConflict},
		{sandbox.ErrNothingSaved, http.StatusConflict},
		{engine.ErrUnavailable, http.StatusServiceUnavailable},
		{engine.ErrUnresponsive, http.StatusServiceUnavailable},
		{localrpc.ErrUnavailable, http.StatusServiceUnavailable},
		{localrpc.ErrOutage, http.StatusServiceUnavailable},
		{membership.ErrState, http.StatusConflict},
		{localrpc.ErrUnreachable, http.StatusBadGateway},
		{secrets.ErrNoKey, http.StatusConflict},
		{service.ErrVolumeLost, http.StatusGone},
		{service.ErrNoStart, http.StatusConflict},
		{guest.ErrTooManyFiles, http.StatusBadRequest},
		{guest.ErrOldAgent, http.StatusConflict},
		{templates.ErrInvalid, http.StatusBadRequest},
		{guest.ErrInit, http.StatusBadRequest},
		{build.ErrStarted, http.StatusConflict},
		{build.ErrTooLarge, http.StatusRequestEntityTooLarge},
		{templates.ErrInUse, http.StatusBadRequest},
		{fs.ErrInvalid, http.StatusBadRequest},
		{syscall.ENOSPC, http.StatusInsufficientStorage},
		{context.Canceled, clientLeft},
	} {
		if errors.Is(err, kind.cause) {
			return refuse(kind.status, "%v", err)
		}
	}
	return refuse(http.StatusInternalServerError, "%v", err)
}

func writeError(w http.ResponseWriter, r *http.Request, err error) {
	e := toError(err)
	infoOf(r.Context()).refusal = e
	if e.Code >= http.StatusInternalServerError && e.Code != http.StatusNotImplemented {
		slog.Warn("request failed", "method", r.Method, "path", loggedPath(r), "status", e.Code, "error", err)
	}
	if e.Code == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	// The SDKs would repeat these, each time waiting as long for the same answer.
	if errors.Is(err, engine.ErrUnresponsive) {
		w.Header().Set("Should-Retry", "false")
	}
	_ = writeJSON(w, e.Code, e)
}

// notFoundIfPaused is for the routes on which E2B knows only running sandboxes.
func notFoundIfPaused(err error) error {
	if _, ok := errors.AsType[*sandbox.StateError](err); ok {
		return refuse(http.StatusNotFound, "%v", err)
	}
	return err
}
