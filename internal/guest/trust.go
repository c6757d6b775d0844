package guest

import "context"

// CallTrust takes a Trust, and answers with a Trusted.
const CallTrust = "/v1/trust"

// Trust makes the guest's programs trust the CA that signs for the hosts with header rules. Both fields are PEM.
type Trust struct {
	CA string `json:"ca"`
	// Roots are the public CAs. They are sent only to a guest that asks for them.
	Roots *string `json:"roots,omitempty"`
}

// Trusted is the answer to Trust.
type Trusted struct {
	// NeedsRoots means that nothing was done, because the image has no list of CAs. With ours alone, other sites would fail.
	NeedsRoots bool `json:"needsRoots,omitempty"`
}

// Trust installs a CA. It calls roots only for an image that has none.
func (c *Client) Trust(ctx context.Context, ca string, roots func() string) error {
	var answer Trusted
	err := c.query(ctx, CallTrust, Trust{CA: ca}, &answer)
	if err == nil && answer.NeedsRoots {
		err = c.query(ctx, CallTrust, Trust{CA: ca, Roots: new(roots())}, &answer)
	}
	return refuseOld(err, "header rules")
}
