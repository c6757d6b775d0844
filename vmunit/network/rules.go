package network

import (
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const tableName = "agentenv"

// closedRanges are never the internet: private, shared, loopback, link-local and reserved
// addresses, and the one public address at which a cloud serves its own hosts.
var closedRanges = []string{
	"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "168.63.129.16/32", "169.254.0.0/16",
	"172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3",
}

// clause is part of a rule: a match or an action.
type clause = []expr.Any

func compare(op expr.CmpOp, data ...byte) expr.Any { return &expr.Cmp{Op: op, Register: 1, Data: data} }

func meta(key expr.MetaKey, value ...byte) clause {
	return clause{&expr.Meta{Key: key, Register: 1}, compare(expr.CmpOpEq, value...)}
}

// from and to match the interfaces whose names start with prefix.
func from(prefix string) clause { return meta(expr.MetaKeyIIFNAME, []byte(prefix)...) }
func to(prefix string) clause   { return meta(expr.MetaKeyOIFNAME, []byte(prefix)...) }

func masked(mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: mask, Xor: make([]byte, 4)}
}

func address(offset uint32, p netip.Prefix) clause {
	return append(meta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV4),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4},
		masked(net.CIDRMask(p.Bits(), 32)), compare(expr.CmpOpEq, p.Masked().Addr().AsSlice()...))
}

func source(p netip.Prefix) clause      { return address(12, p) }
func destination(p netip.Prefix) clause { return address(16, p) }
func only(a netip.Addr) netip.Prefix    { return netip.PrefixFrom(a, 32) }

// dnsTo returns the matches of a query to server, over UDP and over TCP.
func dnsTo(server netip.Addr) (matches []clause) {
	for _, protocol := range []byte{unix.IPPROTO_UDP, unix.IPPROTO_TCP} {
		matches = append(matches, slices.Concat(destination(only(server)), meta(expr.MetaKeyL4PROTO, protocol), clause{
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, compare(expr.CmpOpEq, 0, 53),
		}))
	}
	return matches
}

var (
	answer = clause{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		masked(binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)),
		compare(expr.CmpOpNeq, 0, 0, 0, 0),
	}
	accept     = clause{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop       = clause{&expr.Verdict{Kind: expr.VerdictDrop}}
	reject     = clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}
	masquerade = clause{&expr.Masq{}}
)

func translateTo(a netip.Addr) clause {
	return clause{
		&expr.Immediate{Register: 1, Data: a.AsSlice()},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
	}
}

// ruleset replaces our table in one transaction, and leaves all others alone.
type ruleset struct {
	conn  *nftables.Conn
	table *nftables.Table
}

func newRuleset() ruleset {
	// A transaction and its acknowledgements must each fit in the socket's buffers. Only a lasting connection can fail here.
	conn, _ := nftables.New(nftables.WithSockOptions(func(c *netlink.Conn) error {
		_, _ = c.SetWriteBuffer(4<<20), c.SetReadBuffer(8<<20) // small policies fit without
		return nil
	}))
	r := ruleset{conn: conn, table: &nftables.Table{Family: nftables.TableFamilyINet, Name: tableName}}
	r.conn.AddTable(r.table) // so that deleting it cannot fail
	r.conn.DelTable(r.table)
	return r
}

// chain adds a chain and returns the function that appends a rule to it.
func (r ruleset) chain(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) func(...clause) {
	r.conn.AddTable(r.table)
	chain := r.conn.AddChain(&nftables.Chain{Table: r.table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
	return func(clauses ...clause) {
		r.conn.AddRule(&nftables.Rule{Table: r.table, Chain: chain, Exprs: slices.Concat(clauses...)})
	}
}

func (r ruleset) filter(name string, hook *nftables.ChainHook) func(...clause) {
	return r.chain(name, nftables.ChainTypeFilter, hook, nftables.ChainPriorityFilter)
}

func (r ruleset) postrouting() func(...clause) {
	return r.chain("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
}

func (h *Host) allowDNS(rule func(...clause), inward string) {
	for _, resolver := range h.resolvers {
		for _, query := range dnsTo(resolver) {
			rule(from(inward), query, accept)
		}
	}
}

// forwardOutward lets sender reach the internet through interfaces named inward, and nothing reach it unasked.
func (h *Host) forwardOutward(r ruleset, inward string, sender netip.Prefix, policy Egress) {
	rule := r.filter("forward", nftables.ChainHookForward)
	rule(to(inward), answer, accept)
	rule(to(inward), drop)
	if policy.allowsDNS() {
		h.allowDNS(rule, inward)
	}
	for _, closed := range closedRanges {
		rule(from(inward), destination(netip.MustParsePrefix(closed)), reject)
	}
	for _, allowed := range policy.Allow {
		rule(from(inward), source(sender), destination(allowed), accept)
	}
	for _, denied := range policy.denied() {
		rule(from(inward), destination(denied), reject)
	}
	rule(from(inward), source(sender), accept)
	rule(from(inward), drop)
}

func (h *Host) setRules() error {
	r := newRuleset()
	input := r.filter("input", nftables.ChainHookInput)
	h.allowDNS(input, hostPrefix)
	input(from(hostPrefix), reject)
	h.forwardOutward(r, hostPrefix, h.subnet, Egress{})
	r.postrouting()(from(hostPrefix), masquerade)
	return r.conn.Flush()
}

// setSlotRules repeats the filter inside the slot, where a reload of the host's firewall cannot flush it.
func (h *Host) setSlotRules(policy Egress) error {
	r := newRuleset()
	if len(h.resolvers) > 0 {
		rule := r.chain("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
		for i, alias := range Resolvers {
			for _, query := range dnsTo(alias) {
				rule(from(TapName), query, translateTo(h.resolvers[i%len(h.resolvers)]))
			}
		}
	}
	h.forwardOutward(r, TapName, only(Guest.Addr()), policy)
	r.postrouting()(to(uplinkName), masquerade)
	return r.conn.Flush()
}

// RemoveRules deletes our table. Call it only when no VM is left.
func (h *Host) RemoveRules() error { return newRuleset().conn.Flush() }

// CheckNftables reports whether this process can use nftables.
func CheckNftables() error {
	_, err := new(nftables.Conn).ListTables()
	return err
}
