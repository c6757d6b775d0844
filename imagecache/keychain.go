package imagecache

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"agentenv/internal/ids"
)

const (
	// pickUpTimeout is how long a request waits for the API service to take it. It is short, since public images must keep working while that service is down.
	pickUpTimeout = 2 * time.Second
	// replyTimeout allows for a credential helper that has to call its cloud.
	replyTimeout = 20 * time.Second
)

// keychain gets the host's logins from the API service, since this one can neither read root's files nor run credential helpers.
// The API service long-polls for requests, and sends each reply with its next poll.
type keychain struct {
	requests chan *loginRequest
	pending  sync.Map // requests by ID
}

func newKeychain() *keychain { return &keychain{requests: make(chan *loginRequest)} }

type loginRequest struct {
	ID         string `json:"id"`
	Repository string `json:"repository"`
	replies    chan loginReply
}

type loginReply struct {
	ID    string            `json:"id"`
	Login *authn.AuthConfig `json:"login,omitempty"`
	Error string            `json:"error,omitempty"`
}

func (k *keychain) ask(ctx context.Context, repository string) (*authn.AuthConfig, error) {
	q := &loginRequest{ID: ids.New(), Repository: repository, replies: make(chan loginReply, 1)}
	k.pending.Store(q.ID, q)
	defer k.pending.Delete(q.ID)
	requests, timeout := k.requests, pickUpTimeout
	for {
		select {
		case requests <- q:
			requests = nil // it is sent only once
			timeout = replyTimeout
		case a := <-q.replies:
			if a.Error != "" {
				return nil, errors.New(a.Error)
			}
			return a.Login, nil
		case <-time.After(timeout):
			return nil, errors.New("the API service did not give them")
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// poll delivers the reply to the last request, if there was one, and waits for the next request.
func (k *keychain) poll(ctx context.Context, last loginReply) (*loginRequest, error) {
	if q, ok := k.pending.LoadAndDelete(last.ID); ok {
		q.(*loginRequest).replies <- last
	}
	select {
	case q := <-k.requests:
		return q, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// DockerLogin returns what this process's Docker configuration, with its helpers, has for a repository, or nil.
func DockerLogin(ctx context.Context, repository string) (*authn.AuthConfig, error) {
	repo, err := name.NewRepository(repository)
	if err != nil {
		return nil, err
	}
	authenticator, err := authn.Resolve(ctx, authn.DefaultKeychain, repo)
	if err != nil {
		return nil, fmt.Errorf("read the Docker credentials for %s: %w", repo.RegistryStr(), err)
	}
	if authenticator == authn.Anonymous {
		return nil, nil
	}
	return authn.Authorization(ctx, authenticator)
}

// NewRemote names an image that is to be resolved afresh, with the login that this process has for it.
func NewRemote(ctx context.Context, reference string) (Remote, error) {
	ref, err := ParseReference(reference)
	if err != nil {
		return Remote{}, err
	}
	login, err := DockerLogin(ctx, ref.Context().Name())
	return Remote{Reference: reference, Auth: login, Refresh: true}, err
}
