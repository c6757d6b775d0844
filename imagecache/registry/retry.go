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

// answer is a response's body that fails when it stalls.
type answer struct {
	*http.Response
	cancel  context.CancelCauseFunc
	silence time.Duration
	timer   *time.Timer
}

func (a *answer) Read(p []byte) (int, error) {
	a.timer.Reset(a.silence)
	defer a.timer.Stop()
	return a.Body.Read(p)
}

func (a *answer) Close() error {
	defer a.cancel(nil)
	return a.Body.Close()
}

func (c *Client) askInTime(ctx context.Context, place Repository, req request) (*answer, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	a := &answer{cancel: cancel, silence: min(maxSilence, c.config.Outage)}
	a.timer = time.AfterFunc(a.silence, func() { cancel(errSilent) })
	defer a.timer.Stop()
	var err error
	if a.Response, err = c.ask(ctx, place, req); err != nil { //nolint:bodyclose // the answer does
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		cancel(nil)
	}
	return a, err
}

// askAround tries each place once, and calls use with its answer. It returns the error of the registry itself,
// unless only a mirror's may pass.
func (c *Client) askAround(ctx context.Context, r Repository, req request, use func(*answer) error) (failure error) {
	var passing error
	for _, place := range c.places(r) {
		a, err := c.askInTime(ctx, place, req)
		if err == nil {
			if err = use(a); err == nil {
				return nil
			}
			_ = a.Close()
		}
		if place.Name() == r.Name() {
			failure = err
		} else if !isFinal(err) {
			passing = fmt.Errorf("the mirror %s: %w", place.RegistryStr(), err)
			c.noteFailure(place.RegistryStr(), time.Now())
		}
	}
	if passing != nil && isFinal(failure) && statusOf(failure) != http.StatusNotFound {
		return passing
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

// noteFailure returns when the host's outage began. Reads share that, or each of a guest's retries would wait the whole time.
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
	h.failingSince, h.lastFailure = time.Time{}, time.Time{}
}

// persist calls try until it succeeds, fails for good, or the registry has been failing for as long as patience.
func (c *Client) persist(ctx context.Context, r Repository, patience time.Duration, try func() error) error {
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
		left, wait := patience-time.Since(since), delay/2+rand.N(delay/2)
		if busy, ok := errors.AsType[busyError](err); ok {
			wait = max(wait, busy.wait)
		}
		if unknown, ok := errors.AsType[*net.DNSError](err); left <= 0 || ok && unknown.IsNotFound && patience < c.config.Outage {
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
