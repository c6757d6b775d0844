package envd

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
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
	resp, err := c.send(ctx, method, "/files", path, "root", body)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK {
		defer resp.Body.Close()
		return nil, fmt.Errorf("the guest refused the transfer of %s: %q", path, RefusalOf(resp))
	}
	return resp.Body, nil
}

// Archive asks for a file or folder in the form of package tarcopy. The answer may be a refusal.
func (c *Client) Archive(ctx context.Context, path, user string) (*http.Response, error) {
	return c.send(ctx, http.MethodGet, Archive, path, user, nil)
}

func (c *Client) send(ctx context.Context, method, route, path, user string, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.baseURL+route+"?"+url.Values{"path": {path}, "username": {user}}.Encode(), body)
	if err != nil {
		return nil, err
	}
	maps.Copy(req.Header, c.header)
	req.Header.Set("Content-Type", "application/octet-stream")
	return c.http.Do(req)
}

// RefusalOf reads the message of an answer that is not a success.
func RefusalOf(resp *http.Response) string {
	text, _ := io.ReadAll(io.LimitReader(resp.Body, maxRefusal))
	var refusal struct{ Message string }
	_ = json.Unmarshal(text, &refusal)
	return cmp.Or(refusal.Message, string(bytes.TrimSpace(text)))
}
