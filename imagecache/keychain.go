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
	// attendLimit is short, since public images must go on working while the API service is down.
	attendLimit = 2 * time.Second
	// answerLimit covers a credential helper that has to call its cloud.
	answerLimit = 20 * time.Second
)

// keychain gets the host's logins from the API service, since this one can neither read root's files nor run helpers.
// That service keeps a call open, which returns when there is a question.
type keychain struct {
	questions chan *question
	open      sync.Map // questions by ID
}

type question struct {
	ID         string `json:"id"`
	Repository string `json:"repository"`
	answered   chan answer
}

type answer struct {
	ID    string            `json:"id"`
	Login *authn.AuthConfig `json:"login,omitempty"`
	Error string            `json:"error,omitempty"`
}

func (k *keychain) ask(ctx context.Context, repository string) (*authn.AuthConfig, error) {
	q := &question{ID: ids.New(), Repository: repository, answered: make(chan answer, 1)}
	k.open.Store(q.ID, q)
	defer k.open.Delete(q.ID)
	for asking, limit := k.questions, attendLimit; ; asking, limit = nil, answerLimit {
		select {
		case asking <- q:
		case a := <-q.answered:
			if a.Error != "" {
				return nil, errors.New(a.Error)
			}
			return a.Login, nil
		case <-time.After(limit):
			return nil, errors.New("the API service did not give them")
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// attend takes the answer to the last question, if there was one, and waits for the next.
func (k *keychain) attend(ctx context.Context, last answer) (*question, error) {
	if q, ok := k.open.LoadAndDelete(last.ID); ok {
		q.(*question).answered <- last
	}
	select {
	case q := <-k.questions:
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
