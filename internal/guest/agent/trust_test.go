package agent

import (
	"os"
	"testing"

	"agentenv/internal/guest"
)

func TestTheCAJoinsEachListOnce(t *testing.T) {
	s := &trustStore{root: t.TempDir()}
	const fedora, own = "/etc/pki/tls/certs/ca-bundle.crt", "/app/certs.pem"
	for _, path := range []string{fedora, own} {
		if err := s.write(path, "theirs"); err != nil {
			t.Fatal(err)
		}
	}
	for range 2 {
		if answer, err := s.install(guest.Trust{CA: "ours\n"}, map[string]string{"REQUESTS_CA_BUNDLE": own, "DENO_CERT": "/missing"}); err != nil || answer.NeedsRoots {
			t.Fatal(answer, err)
		}
	}
	for _, path := range []string{fedora, own} {
		if content, _ := os.ReadFile(s.root + path); string(content) != "theirs\nours\n" {
			t.Errorf("%s has %q", path, content)
		}
	}
	restarted := &trustStore{root: s.root}
	restarted.load()
	if got := restarted.variablesBeside(guest.Root{})["NODE_EXTRA_CA_CERTS"]; got != fedora {
		t.Errorf("after a start from the disk, Node is sent to %q", got)
	}
}

func TestAnImageWithoutCAsGetsThePublicOnesToo(t *testing.T) {
	s := &trustStore{root: t.TempDir()}
	if answer, err := s.install(guest.Trust{CA: "ours\n"}, nil); err != nil || !answer.NeedsRoots || len(s.variablesBeside(guest.Root{})) != 0 {
		t.Fatal(answer, err, s.variablesBeside(guest.Root{}))
	}
	if _, err := s.install(guest.Trust{CA: "ours\n", Roots: new("public")}, nil); err != nil {
		t.Fatal(err)
	}
	if content, _ := os.ReadFile(s.root + s.variablesBeside(guest.Root{})["SSL_CERT_FILE"]); string(content) != "public\nours\n" {
		t.Errorf("the list has %q", content)
	}
}
