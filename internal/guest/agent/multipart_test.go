package agent

import "testing"

func TestFilenamesAreReadAsTheirSendersMeantThem(t *testing.T) {
	const node, python = "----formdata-undici-0123", "0123abcd"
	for _, c := range []struct{ boundary, sent, want string }{
		{node, `/a b/é;=.txt`, "/a b/é;=.txt"},
		{node, `say %22hi%22%0A`, "say \"hi\"\n"},
		{node, `a\\b\(c\`, `a\\b\(c\`},
		{node, `100%25%20%09`, `100%25%20%09`},
		{node, `old \"curl\"`, `old "curl"`},
		{python, `a\\\\b\\`, `a\\b\`},
		{python, `%22%09%0A%20%`, "\"\t\n%20%"},
	} {
		name, got := readDisposition(`form-data; name="file"; filename="`+c.sent+`"`, c.boundary)
		if name != "file" || got != c.want {
			t.Errorf("%s reads as %q in the field %q, want %q", c.sent, got, name, c.want)
		}
	}
}
