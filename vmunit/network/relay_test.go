package network

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

var somePolicy = Egress{Domains: []string{"ok.test", "*.wild.test"}}

func TestNames(t *testing.T) {
	for name, want := range map[string]bool{
		"ok.test": true, "OK.test.": true, "a.b.wild.test": true, "wild.test": false, "xwild.test": false, "a.ok.test": false,
		"ok.test.evil": false, ".wild.test": false, "o\u212a.test": false, "a b.wild.test": false, "": false,
	} {
		if somePolicy.allowsName(name) != want {
			t.Errorf("%q: want %v", name, want)
		}
	}
	if all := (Egress{Domains: []string{"*"}}); all.allowsName("10.0.0.1") || !all.allowsName("any.test") {
		t.Error("* must be every name, and no address")
	}
}

func FuzzQuery(f *testing.F) {
	for _, name := range []string{"a.wild.test.", "other.test."} {
		question := dnsmessage.Question{Name: dnsmessage.MustNewName(name), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}
		raw, _ := (&dnsmessage.Message{Questions: []dnsmessage.Question{question, question}}).Pack()
		f.Add(append(raw, "smuggled"...))
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		var m dnsmessage.Message
		if query, _ := filterQuery(raw, somePolicy); query != nil {
			if m.Unpack(query) != nil || len(m.Questions) != 1 || len(query) != 12+int(m.Questions[0].Name.Length)+5 {
				t.Fatalf("%q was passed on", query)
			}
			if name := canonical(m.Questions[0].Name.String()); name != "ok.test" && !strings.HasSuffix(name, ".wild.test") {
				t.Fatalf("%q was asked for", name)
			}
		}
	})
}

func FuzzOpening(f *testing.F) {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: "ok.test"}).HandshakeContext(f.Context()) }()
	name, hello := peek(server, hostOfHello)
	if request := "GET http://ok.test:80/ HTTP/1.1\r\nHost: other\r\n\r\n"; name != "ok.test" || hostOfRequest(strings.NewReader(request)) != name {
		f.Fatalf("the name is %q", name)
	}
	f.Add(hello)
	f.Add([]byte("GET / HTTP/1.1\r\nHost: ok.test\r\n\r\nmore"))
	f.Fuzz(func(t *testing.T, raw []byte) {
		for _, hostOf := range []func(io.Reader) string{hostOfHello, hostOfRequest} {
			conn := bytes.NewBuffer(raw)
			if _, read := peek(conn, hostOf); len(read) > maxSniffed || !bytes.Equal(append(read, conn.Bytes()...), raw) {
				t.Fatal("bytes were lost, or too many were read")
			}
		}
	})
}

func TestTheClosestRuleWins(t *testing.T) {
	policy := Egress{Rules: map[string]map[string]string{"a.b.test": {"by": "name"}, "*.b.test": {"by": "long"}, "*.test": {"by": "short"}, "none.b.test": {}}}
	for name, want := range map[string]string{
		"A.b.test.": "name", "x.a.b.test": "long", "b.test": "short", "none.b.test": "", "test": "", "": "", "*.b.test": "", "a.b.test.evil": "",
	} {
		if headers, found := policy.ruleFor(name); headers["by"] != want || found != (want != "" || name == "none.b.test") {
			t.Errorf("%q has the rule %v", name, headers)
		}
	}
}
