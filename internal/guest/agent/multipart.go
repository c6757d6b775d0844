package agent

import (
	"io"
	"mime"
	"net/http"
	"net/url"
	"regexp"
	"strings"
)

func eachFilePart(r *http.Request, fn func(filename string, content io.Reader) error) error {
	parts, err := r.MultipartReader()
	if err != nil {
		return invalid("malformed multipart body: %v", err)
	}
	_, form, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	for {
		part, err := parts.NextPart()
		if err == io.EOF { // a wrapped EOF is a body cut short
			return nil
		}
		if err != nil {
			return invalid("malformed multipart body: %v", err)
		}
		name, filename := readDisposition(part.Header.Get("Content-Disposition"), form["boundary"])
		if name != "file" {
			continue
		}
		if err := fn(filename, part); err != nil {
			return err
		}
	}
}

var (
	htmlDisposition = regexp.MustCompile(`^form-data; name="([^"]*)"; filename="([^"]*)"$`)
	htmlEscapes     = regexp.MustCompile(`%(22|0A|0D)`)
	// Python's httpx escapes the other control characters too.
	httpxEscapes = regexp.MustCompile(`%(22|0[1-9A-F]|1[0-9AC-F])`)
)

// readDisposition returns a part's names. Part.FileName would cut the path to its last element, and leave its escapes in.
//
// Senders disagree about backslashes. Browsers, Node and curl follow HTML and send one as it is; others double it.
// The first kind is told by its boundaries, which begin with a dash. No sender escapes a percent sign,
// so a name that really has %22 in it is taken to have a quotation mark.
func readDisposition(header, boundary string) (name, filename string) {
	if found := htmlDisposition.FindStringSubmatch(header); found != nil && strings.HasPrefix(boundary, "-") {
		return found[1], unescape(htmlEscapes, found[2])
	}
	_, params, _ := mime.ParseMediaType(header)
	return params["name"], unescape(httpxEscapes, params["filename"])
}

func unescape(escapes *regexp.Regexp, text string) string {
	return escapes.ReplaceAllStringFunc(text, func(escape string) string {
		char, _ := url.PathUnescape(escape) // the pattern has only valid ones
		return char
	})
}
