package network

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
)

// ownComment is the comment on our rules in another's chain.
var ownComment = userdata.AppendString(nil, userdata.TypeComment, tableName)

func isOurs(r *nftables.Rule) bool { return bytes.Equal(r.UserData, ownComment) }

func drops(c *nftables.Chain) bool { return c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop }

func ofIptables(c *nftables.Chain, name string) bool {
	return c.Table.Family == nftables.TableFamilyIPv4 && c.Table.Name == "filter" && c.Name == name
}

// RestoreRules puts back what a reload of the host's firewall has undone.
func (h *Host) RestoreRules() error {
	chains, err := new(nftables.Conn).ListChainsOfTableFamily(nftables.TableFamilyINet)
	if err == nil && !slices.ContainsFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name == tableName }) {
		err = h.setRules()
	}
	return errors.Join(err, enableSysctl("ipv4/ip_forward"), passFirewall(h.PassFirewall))
}

// passFirewall adds or removes two rules in the chain in which ufw and Docker drop forwarded packets. An accept in our own
// table cannot undo a drop in another. They go last, so that they overrule only the policy and none of the operator's rules.
func passFirewall(wanted bool) error {
	conn := new(nftables.Conn)
	chains, err := conn.ListChainsOfTableFamily(nftables.TableFamilyIPv4)
	at := slices.IndexFunc(chains, func(c *nftables.Chain) bool { return ofIptables(c, "FORWARD") })
	if err != nil || at < 0 {
		return err
	}
	chain := chains[at]
	rules, err := conn.GetRules(chain.Table, chain)
	if err != nil {
		return err
	}
	ours := slices.DeleteFunc(slices.Clone(rules), func(r *nftables.Rule) bool { return !isOurs(r) })
	wanted = wanted && drops(chain)
	if wanted && len(ours) == 2 && slices.Equal(rules[len(rules)-2:], ours) {
		return nil
	}
	for _, r := range ours {
		if err := conn.DelRule(r); err != nil {
			return err
		}
	}
	if wanted {
		for _, match := range []clause{from(hostPrefix), to(hostPrefix)} {
			conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: slices.Concat(match, clause{&expr.Counter{}}, accept), UserData: ownComment})
		}
	}
	return conn.Flush()
}

func namesOurLinks(r *nftables.Rule) bool {
	return slices.ContainsFunc(r.Exprs, func(e expr.Any) bool {
		c, ok := e.(*expr.Cmp)
		return ok && bytes.HasPrefix(c.Data, []byte(hostPrefix))
	})
}

// CheckFirewall looks for another firewall that would drop the guests' packets. willPass says that the server lets them through iptables' policy.
func CheckFirewall(ctx context.Context, willPass bool) error {
	const remedy = "accept forwarding from and to the interfaces " + hostPrefix + "* there"
	conn := new(nftables.Conn)
	chains, err := conn.ListChains()
	if err != nil {
		return err
	}
	var blocking []*nftables.Chain
	configured := map[nftables.Table]bool{} // the tables in which the operator has a rule for our links
	for _, c := range chains {
		rules, _ := conn.GetRules(c.Table, c) // a chain that cannot be read is taken not to name us
		if slices.ContainsFunc(rules, func(r *nftables.Rule) bool { return namesOurLinks(r) && !isOurs(r) }) {
			configured[*c.Table] = true
		}
		forwards := c.Hooknum != nil && *c.Hooknum == *nftables.ChainHookForward && (c.Table.Family == nftables.TableFamilyIPv4 || c.Table.Family == nftables.TableFamilyINet)
		if forwards && drops(c) && (!willPass || !ofIptables(c, "FORWARD")) || ofIptables(c, "ufw-reject-forward") && len(rules) > 0 {
			blocking = append(blocking, c)
		}
	}
	for _, c := range blocking {
		if !configured[*c.Table] {
			return fmt.Errorf("firewall: the chain %s of the table %s drops the guests' packets; %s", c.Name, c.Table.Name, remedy)
		}
	}
	// Run iptables-legacy only if its filter table is loaded already, since running it would load that.
	loaded, _ := os.ReadFile("/proc/net/ip_tables_names")
	if !bytes.Contains(loaded, []byte("filter")) {
		return nil
	}
	rules, _ := exec.CommandContext(ctx, "iptables-legacy", "-S").Output()
	if bytes.Contains(rules, []byte("-P FORWARD DROP")) && !bytes.Contains(rules, []byte(hostPrefix)) {
		return errors.New("firewall: iptables-legacy drops the guests' packets; " + remedy)
	}
	return nil
}
