package registry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// blobReader reads a range of a blob. After a broken connection it goes on where it was.
type blobReader struct {
	ctx      context.Context
	client   *Client
	repo     Repository
	digest   string
	from, to int64
	body     *response
}

// Open returns the bytes of a blob from one offset up to another. They are the caller's to check.
func (c *Client) Open(ctx context.Context, r Repository, digest string, from, to int64) io.ReadCloser {
	return &blobReader{ctx: ctx, client: c, repo: r, digest: digest, from: from, to: to}
}

func (b *blobReader) Read(p []byte) (n int, err error) {
	p = p[:min(int64(len(p)), b.to-b.from)]
	if b.from == b.to {
		return 0, io.EOF
	}
	if b.body != nil {
		if n, err = b.readSome(p); err == nil {
			return n, nil
		}
	}
	err = b.client.retry(b.ctx, b.repo, b.client.config.Outage, func() error {
		req := request{http.MethodGet, "/blobs/" + b.digest, http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", b.from, b.to-1)}}}
		return b.client.tryEndpoints(b.ctx, b.repo, req, func(a *response) (err error) {
			if err = b.seek(a); err == nil {
				b.body = a
				n, err = b.readSome(p)
			}
			return err
		})
	})
	if err != nil {
		return 0, fmt.Errorf("read %s@%s: %w", b.repo.Name(), b.digest, err)
	}
	return n, nil
}

// seek makes a response begin at the wanted offset, by discarding bytes if the registry has ignored the range.
func (b *blobReader) seek(a *response) error {
	if a.StatusCode == http.StatusPartialContent {
		if got := a.Header.Get("Content-Range"); !strings.HasPrefix(got, fmt.Sprintf("bytes %d-", b.from)) {
			return fmt.Errorf("a request for the bytes from %d got %.60q", b.from, got)
		}
		return nil
	}
	if b.from > 0 || a.ContentLength > b.to {
		b.client.host(b.repo.RegistryStr()).noRanges.Store(true)
	}
	skipped, err := io.CopyN(io.Discard, a, b.from)
	b.client.Fetched.Add(skipped)
	return endsEarly(err)
}

// readSome returns bytes or an error, never both.
func (b *blobReader) readSome(p []byte) (int, error) {
	n, err := io.ReadAtLeast(b.body, p, min(len(p), 1))
	b.from += int64(n)
	b.client.Fetched.Add(int64(n))
	if err != nil {
		_ = b.Close()
	}
	return n, endsEarly(err)
}

func endsEarly(err error) error {
	if errors.Is(err, io.EOF) {
		return errors.New("the blob ends early")
	}
	return err
}

func (b *blobReader) Close() error {
	if b.body == nil {
		return nil
	}
	body := b.body
	b.body = nil
	return body.Close()
}

// Confirm makes sure that a repository has a blob, and lets this caller read it.
func (c *Client) Confirm(ctx context.Context, r Repository, digest string) error {
	// Not HEAD, since a URL to which that is redirected may be signed for GET alone.
	blob := c.Open(ctx, r, digest, 0, 1)
	defer blob.Close()
	_, err := blob.Read(make([]byte, 1))
	return err
}
