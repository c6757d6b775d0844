package envd

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
)

// maxRefusal bounds what is read of an error's body.
const maxRefusal = 1 << 10

// Upload writes a file as root, and makes its folders.
func (c *Client) Upload(ctx context.Context, path string, content io.Reader) error {
	answer, err := c.transfer(ctx, http.MethodPost, path, content)
	if err != nil {
		return err
	}
	return answer.Close()
}

// Download returns the content of a file. The guest decides how long that is.
func (c *Client) Download(ctx context.Context, path string) (io.ReadCloser, error) {
	return c.transfer(ctx, http.MethodGet, path, nil)
}

func (c *Client) transfer(ctx context.Context, method, path string, body io.Reader) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.baseURL+"/files?"+url.Values{"path": {path}, "username": {"root"}}.Encode(), body)
	if err != nil {
		return nil, err
	}
	maps.Copy(req.Header, c.header)
	req.Header.Set("Content-Type", "application/octet-stream")
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK {
		defer resp.Body.Close()
		text, _ := io.ReadAll(io.LimitReader(resp.Body, maxRefusal))
		return nil, fmt.Errorf("the guest refused the transfer of %s: %q", path, bytes.TrimSpace(text))
	}
	return resp.Body, nil
}
