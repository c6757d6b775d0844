package network

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"agentenv/internal/inside"
	"agentenv/internal/pipe"
)

// maxQuery is far above any real one. Without EDNS it is also the most that an answer over UDP can have.
const maxQuery = 512

// filterQuery returns either the query to forward or the refusal to answer with. It returns neither if raw is not a query.
// The forwarded query is encoded anew, so that a guest can send out nothing but the allowed name.
func filterQuery(raw []byte, policy Egress) (query, answer []byte) {
	var p dnsmessage.Parser
	header, err := p.Start(raw)
	if err != nil || header.Response {
		return nil, nil
	}
	question, err := p.Question()
	if err != nil {
		return nil, nil
	}
	m := dnsmessage.Message{Header: dnsmessage.Header{ID: header.ID, RecursionDesired: true}, Questions: []dnsmessage.Question{question}}
	if question.Class == dnsmessage.ClassINET && policy.allowsName(question.Name.String()) {
		query, _ = m.Pack()
		return query, nil
	}
	m.Response = true
	m.RecursionAvailable = true
	m.RCode = dnsmessage.RCodeNameError
	answer, _ = m.Pack()
	return nil, answer
}

func writeFramed(w io.Writer, message []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...))
	return err
}

func readFramed(r io.Reader) ([]byte, error) {
	var size uint16
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(r, int64(size)))
}

// answer returns the reply to a guest's query for the name server with the given index, or nil if there is none.
func (r *relay) answer(ctx context.Context, network string, server int, raw []byte) []byte {
	policy := r.current()
	query, answer := filterQuery(raw, policy)
	servers := r.host.nameServers(policy)
	if query == nil || server >= len(servers) {
		return answer
	}
	// A policy's own name servers must be open to guests. The host's need not be.
	if inside.Within(r.host.closed, servers[server]) && !slices.Contains(r.host.Resolvers, servers[server]) {
		return nil
	}
	conn, err := r.dial(ctx, network, netip.AddrPortFrom(servers[server], 53))
	if err != nil {
		return nil
	}
	defer conn.Close()
	defer pipe.AbortWith(ctx, conn)()
	_ = conn.SetDeadline(time.Now().Add(relayTimeout / 3))
	if network == "udp" {
		answer = make([]byte, maxQuery)
		_, _ = conn.Write(query) // the read then fails too
		n, _ := conn.Read(answer)
		return answer[:n]
	}
	if writeFramed(conn, query) == nil {
		answer, _ = readFramed(conn)
	}
	return answer
}

func (r *relay) serveUDPQueries(server int) func(*net.UDPConn) {
	return func(socket *net.UDPConn) {
		for {
			raw := make([]byte, maxQuery)
			n, guest, err := socket.ReadFromUDPAddrPort(raw)
			if errors.Is(err, net.ErrClosed) {
				return
			}
			r.start(func(ctx context.Context, _ *flow) {
				if answer := r.answer(ctx, "udp", server, raw[:n]); len(answer) > 0 {
					_, _ = socket.WriteToUDPAddrPort(answer, guest) // if this is lost, the guest asks again
				}
			})
		}
	}
}

func (r *relay) serveTCPQueries(server int) serveConn {
	return func(ctx context.Context, _ *flow, guest *net.TCPConn) {
		for {
			_ = guest.SetDeadline(time.Now().Add(relayTimeout))
			raw, err := readFramed(guest)
			if err != nil {
				return
			}
			if answer := r.answer(ctx, "tcp", server, raw); len(answer) == 0 || writeFramed(guest, answer) != nil {
				return
			}
		}
	}
}
