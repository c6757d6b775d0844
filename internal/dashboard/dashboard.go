// Package dashboard serves the web pages below /ui. make build compiles web/ into dist/, which is embedded.
package dashboard

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"
)

// Path is where the pages are.
const Path = "/ui"

//go:embed all:dist
var dist embed.FS

// policy allows no script by its origin, since a guest's file can be fetched from this origin too. The terminal sets styles as attributes.
const policy = "default-src 'none'; script-src 'nonce-%[1]s'; style-src-elem 'nonce-%[1]s'; style-src-attr 'unsafe-inline'; connect-src 'self'; img-src data:; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

const page = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>agentenv</title>
<link rel="icon" href="data:image/svg+xml,%%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%%3E%%3Cpath d='M1 8h5m9-5H9L6 8l3 5h6' fill='none' stroke='%%232f6fde' stroke-width='2.5'/%%3E%%3C/svg%%3E">
<link rel="stylesheet" nonce="%[1]s" href="/ui/assets/main.css?%[2]s">
<script type="module" nonce="%[1]s" src="/ui/assets/main.js?%[2]s"></script>
<body><noscript>The dashboard needs JavaScript.</noscript><div id="app"></div></body>
</html>
`

// version is in the assets' URLs, so that browsers may keep them for good. It is empty in a program that was built without them.
var version = sync.OnceValue(func() string {
	script, err := dist.ReadFile("dist/main.js")
	if err != nil {
		return ""
	}
	style, _ := dist.ReadFile("dist/main.css")
	return fmt.Sprintf("%.8x", sha256.Sum256(append(script, style...)))
})

// Serve answers a GET below Path. Every path but those of the assets gets the one page, which chooses its view.
func Serve(w http.ResponseWriter, r *http.Request) {
	h := w.Header()
	h.Set("X-Content-Type-Options", "nosniff")
	if version() == "" {
		http.Error(w, "This program was built without the dashboard. make build includes it.", http.StatusNotFound)
		return
	}
	if name, isAsset := strings.CutPrefix(r.URL.Path, Path+"/assets/"); isAsset {
		content, err := fs.ReadFile(dist, "dist/"+name)
		if err != nil {
			http.NotFound(w, r)
			return
		}
		if h.Set("Cache-Control", "no-cache"); r.URL.RawQuery == version() {
			h.Set("Cache-Control", "max-age=31536000, immutable")
		}
		http.ServeContent(w, r, path.Base(name), time.Time{}, bytes.NewReader(content))
		return
	}
	nonce := rand.Text()
	h.Set("Content-Type", "text/html; charset=utf-8")
	h.Set("Content-Security-Policy", fmt.Sprintf(policy, nonce))
	h.Set("Cross-Origin-Opener-Policy", "same-origin")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cache-Control", "no-store")
	_, _ = fmt.Fprintf(w, page, nonce, version())
}
