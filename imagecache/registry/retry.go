package registry

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/http"
	"time"

	"agentenv/internal/localrpc"
)

const (
	// maxSilence is how long a registry may say nothing before the request is made again.
	maxSilence = 30 * time.Second
	firstDelay = 100 * time.Millisecond
	maxDelay   = 5 * time.Second
)

var errSilent = errors.New("the registry has stopped answering")

// response is an HTTP response whose body fails when it stalls.
type response struct {
	*http.Response
	cancel  context.CancelCauseFunc
	silence time.Duration
	timer   *time.Timer
}

func (a *response) Read(p []byte) (int, error) {
	a.timer.Reset(a.silence)
	defer a.timer.Stop()
	return a.Body.Read(p)
}

func (a *response) Close() error {
	defer a.cancel(nil)
	return a.Body.Close()
}

func (c *Client) doWithTimeout(ctx context.Context, endpoint Repository, req request) (*response, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	a := &response{cancel: cancel, silence: min(maxSilence, c.config.Outage)}
	a.timer = time.AfterFunc(a.silence, func() { cancel(errSilent) })
	defer a.timer.Stop()
	var err error
	if a.Response, err = c.do(ctx, endpoint, req); err != nil { //nolint:bodyclose // closed by response.Close
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		cancel(nil)
	}
	return a, err
}

// tryEndpoints tries the registry and each mirror once, and calls use with the response, until that succeeds. It returns
// the registry's error, unless that is final and a mirror's is temporary, which makes another round worthwhile.
func (c *Client) tryEndpoints(ctx context.Context, r Repository, req request, use func(*response) error) (failure error) {
	var temporary error
	for _, endpoint := range c.endpoints(r) {
		a, err := c.doWithTimeout(ctx, endpoint, req)
		if err == nil {
			if err = use(a); err == nil {
				return nil
			}
			_ = a.Close()
		}
		if endpoint.Name() == r.Name() {
			failure = err
		} else if !isFinal(err) {
			temporary = fmt.Errorf("the mirror %s: %w", endpoint.RegistryStr(), err)
			c.noteFailure(endpoint.RegistryStr(), time.Now())
		}
	}
	if temporary != nil && isFinal(failure) && statusOf(failure) != http.StatusNotFound {
		return temporary
	}
	return failure
}

// isFinal reports whether asking again would give the same answer.
func isFinal(err error) bool {
	status := statusOf(err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return untrusted || speaksNoTLS(err) || errors.Is(err, fs.ErrInvalid) ||
		status >= 300 && status < 500 && status != http.StatusRequestTimeout && status != http.StatusTooManyRequests
}

func speaksNoTLS(err error) bool {
	_, garbled := errors.AsType[tls.RecordHeaderError](err)
	return garbled || errors.Is(err, http.ErrSchemeMismatch) || errors.Is(err, errNotTLS)
}

// noteFailure returns when the host's outage began. All reads share that time, or each of a guest's retries would wait out the whole limit again.
func (c *Client) noteFailure(name string, began time.Time) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	h := c.hostLocked(name)
	if began.Sub(h.lastFailure) > 2*maxDelay {
		h.failingSince = began
	}
	h.lastFailure = time.Now()
	return h.failingSince
}

func (c *Client) noteSuccess(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	h := c.hostLocked(name)
	h.failingSince = time.Time{}
	h.lastFailure = time.Time{}
}

// retry calls try until it succeeds, fails for good, or the registry has been failing for as long as timeout.
func (c *Client) retry(ctx context.Context, r Repository, timeout time.Duration, try func() error) error {
	start := time.Now()
	for delay := firstDelay; ; delay = min(2*delay, maxDelay) {
		began := time.Now()
		err := try()
		switch {
		case err == nil:
			c.noteSuccess(r.RegistryStr())
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case isFinal(err):
			return describe(r, err)
		}
		since := c.noteFailure(r.RegistryStr(), began)
		if start.Before(since) {
			since = start
		}
		left := timeout - time.Since(since)
		wait := delay/2 + rand.N(delay/2)
		if busy, ok := errors.AsType[busyError](err); ok {
			wait = max(wait, busy.wait)
		}
		// A host that DNS does not know is not waited for while a reference is resolved, which has the shorter timeout.
		dnsErr, ok := errors.AsType[*net.DNSError](err)
		unknownHost := ok && dnsErr.IsNotFound && timeout < c.config.Outage
		if left <= 0 || unknownHost {
			return localrpc.Unreachable("the registry %s has been failing for %s: %v", r.RegistryStr(), time.Since(since).Round(time.Second), err)
		}
		select {
		case <-time.After(min(wait, left)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// describe gives a final error its kind and a remedy.
func describe(r Repository, err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case statusOf(err) == http.StatusNotFound:
		return localrpc.NotFound("the registry does not have it: %v", err)
	case isDenied(err):
		return localrpc.Invalid("the registry refused access; check the name, or run docker login on the host: %v", err)
	case untrusted:
		return localrpc.Invalid("%v; name the registry's CA in registries.ca_file", err)
	case speaksNoTLS(err):
		return localrpc.Invalid("%s does not keep to TLS; if that is intended, list it in registries.plain_http: %v", r.RegistryStr(), err)
	}
	return localrpc.Invalid("%v", err)
}
