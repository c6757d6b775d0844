package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"strconv"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"agentenv/internal/guest/envd"
)

const defaultKeepalive = 90 * time.Second

func invalid(format string, args ...any) error {
	return connect.NewError(connect.CodeInvalidArgument, fmt.Errorf(format, args...))
}

func exhausted(format string, args ...any) error {
	return connect.NewError(connect.CodeResourceExhausted, fmt.Errorf(format, args...))
}

// classify is the one place where the agent's errors get their codes.
func classify(err error) *connect.Error {
	if coded, ok := errors.AsType[*connect.Error](err); ok {
		return coded
	}
	for _, kind := range []struct {
		code   connect.Code
		causes []error
	}{
		{connect.CodeUnauthenticated, []error{errUnknownUser}},
		{connect.CodeNotFound, []error{fs.ErrNotExist, syscall.ESRCH}},
		{connect.CodeFailedPrecondition, []error{errNoStdin, errNoTerminal, syscall.ENOTEMPTY}},
		{connect.CodeInvalidArgument, []error{fs.ErrInvalid, syscall.EISDIR, syscall.ENOTDIR, syscall.EEXIST, syscall.EINVAL, syscall.ENAMETOOLONG, syscall.ELOOP, syscall.EXDEV}},
		{connect.CodePermissionDenied, []error{fs.ErrPermission, syscall.EROFS}},
		{connect.CodeResourceExhausted, []error{syscall.ENOSPC, syscall.ENOMEM, syscall.EAGAIN, syscall.EMFILE}},
		{connect.CodeDeadlineExceeded, []error{context.DeadlineExceeded}},
		{connect.CodeCanceled, []error{context.Canceled}},
	} {
		for _, cause := range kind.causes {
			if errors.Is(err, cause) {
				return connect.NewError(kind.code, err)
			}
		}
	}
	return connect.NewError(connect.CodeInternal, err)
}

// rpcUser is the name in an RPC's Basic credentials, which have no password.
func rpcUser(header http.Header) string {
	name, _, _ := (&http.Request{Header: header}).BasicAuth()
	return name
}

func unary[In, Out any](mux *http.ServeMux, procedure string, fn func(context.Context, http.Header, *In) (Out, error)) {
	mux.Handle(procedure, connect.NewUnaryHandler(procedure, func(ctx context.Context, req *connect.Request[In]) (*connect.Response[Out], error) {
		out, err := fn(ctx, req.Header(), req.Msg)
		if err != nil {
			return nil, classify(err)
		}
		return connect.NewResponse(&out), nil
	}, envd.HandlerOptions()))
}

func streaming[In, Out any](mux *http.ServeMux, procedure string, fn func(context.Context, http.Header, *In, func(*Out) error) error) {
	mux.Handle(procedure, connect.NewServerStreamHandler(procedure, func(ctx context.Context, req *connect.Request[In], stream *connect.ServerStream[Out]) error {
		if err := fn(ctx, req.Header(), req.Msg, stream.Send); err != nil {
			return classify(err)
		}
		return nil
	}, envd.HandlerOptions()))
}

// keepaliveInterval is how long a stream may be silent before its client wants a keep-alive message.
func keepaliveInterval(header http.Header) time.Duration {
	if seconds, err := strconv.ParseUint(header.Get("Keepalive-Ping-Interval"), 10, 31); err == nil && seconds > 0 {
		return time.Duration(seconds) * time.Second
	}
	return defaultKeepalive
}

// restHandler answers an error from fn in the shape of envd's REST routes.
func restHandler(fn func(http.ResponseWriter, *http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		err := fn(w, r)
		if err == nil {
			return
		}
		coded := classify(err)
		status, known := map[connect.Code]int{
			connect.CodeInvalidArgument: http.StatusBadRequest, connect.CodeUnauthenticated: http.StatusUnauthorized,
			connect.CodePermissionDenied: http.StatusForbidden, connect.CodeNotFound: http.StatusNotFound,
		}[coded.Code()]
		if errors.Is(err, syscall.ENOSPC) {
			status = http.StatusInsufficientStorage
		} else if !known {
			status = http.StatusInternalServerError
		}
		writeJSON(w, status, map[string]any{"code": status, "message": coded.Message()})
	}
}

// drainBody reads the rest of an upload. After an early error, a client that is still sending would otherwise see a reset and not the error.
func drainBody(r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }
