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

func port(protocol byte, number uint16) clause {
	return append(meta(expr.MetaKeyL4PROTO, protocol),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: destinationPort, Len: 2}, compare(expr.CmpOpEq, binaryutil.BigEndian.PutUint16(number)...))
}

// The offsets of the ports in TCP's header.
const sourcePort, destinationPort = 0, 2

var isTCP = meta(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP)

func volumePorts(offset uint32) clause {
	return slices.Concat(isTCP, clause{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: 2},
		compare(expr.CmpOpGte, binaryutil.BigEndian.PutUint16(FirstVolumePort)...), compare(expr.CmpOpLt, binaryutil.BigEndian.PutUint16(FirstVolumePort+MaxVolumes)...),
	})
}

// dnsTo returns the matches of a query to server, over UDP and over TCP.
func dnsTo(server netip.Addr) (matches []clause) {
	for _, protocol := range []byte{unix.IPPROTO_UDP, unix.IPPROTO_TCP} {
		matches = append(matches, slices.Concat(destination(only(server)), port(protocol, 53)))
	}
	return matches
}

func state(bits uint32) clause {
	return clause{&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, masked(binaryutil.NativeEndian.PutUint32(bits)), compare(expr.CmpOpNeq, 0, 0, 0, 0)}
}

func rateAbove(kind expr.LimitType, perSecond, burst int) clause {
	return clause{&expr.Limit{Type: kind, Rate: uint64(perSecond), Over: true, Unit: expr.LimitTimeSecond, Burst: uint32(burst)}}
}

var (
	established   = state(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)
	newConnection = state(expr.CtStateBitNEW)
	// replying matches the packets of a connection that go to whoever opened it.
	replying   = clause{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}, compare(expr.CmpOpEq, 1)}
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

func toRelay(port uint16) clause {
	return clause{
		&expr.Immediate{Register: 1, Data: Gateway.AsSlice()}, &expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(port)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2},
	}
}

// ruleset replaces our table in one transaction, and leaves all others alone.
type ruleset struct {
	conn  *nftables.Conn
	table *nftables.Table
}

// replaceRules sets the rules that fill adds, in the calling thread's namespace.
func replaceRules(fill func(ruleset)) error {
	// A transaction and its acknowledgements must each fit in the socket's buffers.
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		// If these fail, small policies still fit.
		_ = c.SetWriteBuffer(4 << 20)
		_ = c.SetReadBuffer(8 << 20)
		return nil
	}))
	if err != nil {
		return err
	}
	// Closing the socket waits until the kernel has freed the old rules, which takes an RCU grace period.
	defer func() { go conn.CloseLasting() }() //nolint:errcheck // nothing is buffered
	r := ruleset{conn: conn, table: &nftables.Table{Family: nftables.TableFamilyINet, Name: tableName}}
	r.conn.AddTable(r.table) // so that deleting it cannot fail
	r.conn.DelTable(r.table)
	fill(r)
	return conn.Flush()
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
