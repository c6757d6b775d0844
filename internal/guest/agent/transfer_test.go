package agent

import (
	"bytes"
	"compress/gzip"
	"io"
	"maps"
	"mime/multipart"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest/envd"
)

const octets = "application/octet-stream"

func (f *fixture) files(name string) string { return "/files?path=" + url.QueryEscape(f.path(name)) }

func (f *fixture) upload(name, content string, header ...string) reply {
	f.Helper()
	return f.request(http.MethodPost, f.files(name), []byte(content), append([]string{"Content-Type", octets}, header...)...)
}

// form returns a multipart body with a file for each name, whose content is that name.
func (f *fixture) form(names ...string) (body []byte, contentType string) {
	var buf bytes.Buffer
	w := multipart.NewWriter(&buf)
	f.must(w.WriteField("ignored", "x"))
	for _, name := range names {
		part, err := w.CreateFormFile("file", f.path(name))
		f.must(err)
		_, err = io.WriteString(part, name)
		f.must(err)
	}
	f.must(w.Close())
	return buf.Bytes(), w.FormDataContentType()
}

func TestAnUploadMakesFoldersAndKeepsTheModeOfAFileThatItReplaces(t *testing.T) {
	f := newFixture(t)
	f.expectReply(f.upload("new/a", "the first content"), http.StatusOK, `"path":"`+f.path("new/a")+`"`)
	f.expectFile("new/a", "the first content")
	f.must(os.Chmod(f.path("new/a"), 0o700))
	f.expectReply(f.upload("new/a", "second"), http.StatusOK, `"name":"a"`)
	f.expectFile("new/a", "second")
	if info, err := os.Stat(f.path("new/a")); err != nil || info.Mode() != 0o700 {
		t.Errorf("the file is now %v: %v", info, err)
	}
}

func TestAGzippedUpload(t *testing.T) {
	f := newFixture(t)
	var packed strings.Builder
	w := gzip.NewWriter(&packed)
	_, err := io.WriteString(w, "content")
	f.must(err, w.Close())
	f.expectReply(f.upload("a", packed.String(), "Content-Encoding", "gzip"), http.StatusOK, "")
	f.expectFile("a", "content")
}

func TestAnUploadOfSeveralFiles(t *testing.T) {
	f := newFixture(t)
	body, contentType := f.form("a", "sub/b")
	f.expectReply(f.request(http.MethodPost, "/files", body, "Content-Type", contentType), http.StatusOK, f.path("sub/b"))
	f.expectFile("a", "a")
	f.expectFile("sub/b", "sub/b")
	f.expectReply(f.request(http.MethodPost, f.files("c"), body, "Content-Type", contentType), http.StatusBadRequest, "several files")
	f.expectReply(f.request(http.MethodPost, "/files", body[:20], "Content-Type", contentType), http.StatusBadRequest, "malformed multipart")
}

func TestUploadsThatAreRefused(t *testing.T) {
	f := newFixture(t)
	f.write("dir/file", "")
	for words, got := range map[string]reply{
		"is a directory":       f.upload("dir", "x"),
		"file exists":          f.upload("dir/file/below", "x"),
		"is not gzip":          f.upload("a", "this is plain text", "Content-Encoding", "gzip"),
		"is not supported":     f.upload("a", "x", "Content-Encoding", "br"),
		"Content-Type must be": f.upload("a", "x", "Content-Type", "text/plain"),
		"the limit is 4096":    f.upload("a", "x", "X-Metadata-Big", strings.Repeat("v", maxMetadata)),
		"a path is required":   f.request(http.MethodPost, "/files", nil, "Content-Type", octets),
	} {
		f.expectReply(got, http.StatusBadRequest, words)
	}
	f.expectReply(f.request(http.MethodPost, f.files("a")+"&username=no-such-user", nil), http.StatusUnauthorized, "invalid username")
	if _, err := os.Stat(f.path("a")); !os.IsNotExist(err) {
		t.Errorf("a refused upload has left a file: %v", err)
	}
}

func TestAnUploadReplacesAFilesMetadata(t *testing.T) {
	f := newFixture(t)
	if err := unix.Setxattr(f.dir, "user.probe", nil, 0); err != nil {
		t.Skipf("the temporary folder has no extended attributes: %v", err)
	}
	for _, key := range []string{"First", "Second"} {
		f.expectReply(f.upload("a", "", "X-Metadata-"+key, "value"), http.StatusOK, "")
		entry, err := f.onPath(envd.FilesystemStat, "a")
		if want := map[string]string{strings.ToLower(key): "value"}; err != nil || !maps.Equal(entry.Metadata, want) {
			t.Errorf("the metadata is %v, want %v: %v", entry.Metadata, want, err)
		}
	}
}

func TestDownload(t *testing.T) {
	f := newFixture(t)
	content := strings.Repeat("0123456789", 1000)
	f.write("a.json", content)
	got := f.request(http.MethodGet, f.files("a.json"), nil)
	if got.body != content || got.header.Get("Content-Type") != "application/json" || got.header.Get("Content-Disposition") != "inline; filename=a.json" {
		t.Errorf("got %d bytes with %v", len(got.body), got.header)
	}
	if part := f.request(http.MethodGet, f.files("a.json"), nil, "Range", "bytes=3-5"); part.status != http.StatusPartialContent || part.body != "345" {
		t.Errorf("a range gave %d %.20q", part.status, part.body)
	}
	f.expectReply(f.request(http.MethodGet, f.files("missing"), nil), http.StatusNotFound, "does not exist")
	f.expectReply(f.request(http.MethodGet, f.files(""), nil), http.StatusBadRequest, "is a directory")
}

func TestDownloadingFilesThatHaveNoSize(t *testing.T) {
	f := newFixture(t)
	f.expectReply(f.request(http.MethodGet, "/files?path=/proc/self/status", nil), http.StatusOK, "Pid:")
	f.must(syscall.Mkfifo(f.path("fifo"), 0o600))
	if got := f.request(http.MethodGet, f.files("fifo"), nil); got.status != http.StatusOK || got.body != "" {
		t.Errorf("a FIFO without a writer gave %+v", got)
	}
}

func TestAFolderIsCopiedOutAndBackIn(t *testing.T) {
	f := newFixture(t)
	f.write("from/sub/a", "12345")
	archive := func(path string) string { return envd.Archive + "?name=copy&path=" + url.QueryEscape(path) }
	out := f.request(http.MethodGet, archive(f.path("from")), nil)
	if size := out.header.Get(envd.ArchiveSizeHeader); size != "5" {
		t.Errorf("the size is %q", size)
	}
	for target, file := range map[string]string{"new/renamed": "new/renamed/sub/a", "into/": "into/copy/sub/a"} {
		f.expectReply(f.request(http.MethodPost, archive(f.dir+"/"+target), []byte(out.body)), http.StatusNoContent, "")
		f.expectFile(file, "12345")
	}
	f.expectReply(f.request(http.MethodGet, archive(f.path("missing")), nil), http.StatusNotFound, "")
}
