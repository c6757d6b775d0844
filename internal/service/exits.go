package service

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"strings"

	"agentenv/internal/auth"
	"agentenv/internal/egress"
	"agentenv/internal/guest"
	"agentenv/internal/pipe"
	"agentenv/internal/sandbox"
	"agentenv/internal/secrets"
	"agentenv/vmunit/network"
)

// Exits does for sandboxes' outgoing traffic what takes their teams' secrets.
type Exits struct {
	Secrets *secrets.Store
	Vault   *secrets.Vault
	Teams   *auth.Teams
	Broker  *egress.Broker
	// Issuer is the URL at which the receivers of identity tokens find the key set.
	Issuer string
	// PublicRoots returns the host's list of CAs, for an image that has none.
	PublicRoots func() string
	// CheckReachable is network.Host.CheckReachable.
	CheckReachable func(ctx context.Context, host string) error
	// Refresh brings in what other nodes have changed, as far as that is possible now.
	Refresh func()
}

// Prepare checks that a policy can be enforced for a team, and gives its proxy a password.
func (x *Exits) Prepare(ctx context.Context, team string, policy *network.Egress, password string) (err error) {
	if len(policy.Rules) > 0 {
		if _, err := x.Vault.CA(); err != nil {
			return err
		}
	}
	if policy.Proxy == nil {
		return nil
	}
	if err := x.CheckReachable(ctx, policy.Proxy.Host); err != nil {
		return fmt.Errorf("%w network.egressProxy: %w", auth.ErrInvalid, err)
	}
	if password != "" {
		policy.Proxy.SealedPassword, err = x.Vault.Seal(team, password)
	}
	return err
}

// Exit implements sandbox.Exits.
func (x *Exits) Exit(s *sandbox.Sandbox) network.Exit {
	issuer, _ := url.Parse(x.Issuer) // the settings have checked it
	return exit{x, s.Audiences, secrets.Identity{
		Issuer: x.Issuer, Team: s.Team, Sandbox: s.ID, Template: s.TemplateID, Parent: s.ParentID,
		// A later team of the same name must not pass for this one.
		Subject: fmt.Sprintf("spiffe://%s/team/%s/sandbox/%s", strings.ToLower(issuer.Hostname()), x.Teams.Tenant(s.Team), s.ID),
	}}
}

// Trust implements sandbox.Exits.
func (x *Exits) Trust(ctx context.Context, agent *guest.Client) error {
	ca, err := x.Vault.CA()
	if err != nil {
		return err
	}
	return agent.Trust(ctx, ca.PEM(), x.PublicRoots)
}

// exit is that of one sandbox.
type exit struct {
	*Exits
	audiences map[string]string
	identity  secrets.Identity
}

func (e exit) Unseal(sealed string) (string, error) { return e.Vault.Unseal(e.identity.Team, sealed) }

func (e exit) Intercept(ctx context.Context, i network.Interception) {
	flow := egress.Flow{Sandbox: e.identity.Sandbox, Name: i.Name, Guest: i.Guest, Hello: i.Hello, Dial: i.Dial}
	flow.Headers = func() (map[string]string, error) { return e.fill(i.Headers()) }
	ca, err := e.Vault.CA()
	if err == nil {
		flow.Certificate, err = ca.Issue(i.Name)
	}
	if err != nil {
		slog.Debug("cannot sign for a header rule", "sandbox_id", flow.Sandbox, "error", err)
		pipe.Abort(i.Guest)
		return
	}
	e.Broker.Carry(ctx, flow)
}

// fill returns a rule's headers with the values that their placeholders have now.
func (e exit) fill(rule map[string]string) (map[string]string, error) {
	refreshed := false
	valueOf := func(p secrets.Placeholder) (string, error) {
		if p.IsToken {
			if audience, declared := e.audiences[p.Name]; declared {
				return e.Vault.Token(e.identity, audience)
			}
			return "", fmt.Errorf("the sandbox's iam has no token %q", p.Name)
		}
		if !refreshed {
			refreshed = true
			e.Refresh()
		}
		value, err := e.Secrets.Value(e.identity.Team, p.Name)
		// A key that was read from a file often has its line's end, which no header can.
		return strings.TrimRight(value, "\r\n"), err
	}
	headers := map[string]string{}
	for name, text := range rule {
		value, err := secrets.Expand(text, valueOf)
		if err != nil {
			return nil, err
		}
		headers[name] = value
	}
	return headers, nil
}
