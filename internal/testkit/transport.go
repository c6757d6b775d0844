package testkit

import "net/http"

// RoundTrip lets the product's own clients call the host, whatever their URL.
func (c *Client) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("X-API-Key", c.key)
	return c.http().Transport.RoundTrip(req)
}
