package agent

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
)

// download serves GET /files.
func (a *agent) download(w http.ResponseWriter, r *http.Request) error {
	acct, err := a.account(r.URL.Query().Get("username"))
	if err != nil {
		return err
	}
	path := acct.resolve(r.URL.Query().Get("path"))
	// Without O_NONBLOCK, opening a FIFO would wait for a writer.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if absent(err) {
		return notFound(path)
	}
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		return invalid("path '%s' is a directory", path)
	}
	w.Header().Set("Content-Type", cmp.Or(mime.TypeByExtension(filepath.Ext(path)), "application/octet-stream"))
	w.Header().Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": info.Name()}))
	// ServeContent needs the size. Files of /proc and /sys report a wrong one, and are told by having no blocks.
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && stat.Blocks > 0 {
		http.ServeContent(w, r, "", info.ModTime(), f)
		return nil
	}
	n, err := io.Copy(w, f)
	if err != nil && n > 0 {
		panic(http.ErrAbortHandler) // a clean end would pass for the whole file
	}
	return err
}

type uploaded struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// upload serves POST /files.
func (a *agent) upload(w http.ResponseWriter, r *http.Request) error {
	results, err := a.receive(r)
	if err != nil {
		drainBody(r)
		return err
	}
	writeJSON(w, http.StatusOK, results)
	return nil
}

func (a *agent) receive(r *http.Request) ([]uploaded, error) {
	acct, err := a.account(r.URL.Query().Get("username"))
	if err != nil {
		return nil, err
	}
	metadata, err := metadataFromHeader(r.Header)
	if err != nil {
		return nil, err
	}
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		if r.Body, err = gzip.NewReader(r.Body); err != nil {
			r.Body = http.NoBody
			return nil, invalid("the body is not gzip: %v", err)
		}
	default:
		return nil, invalid("Content-Encoding %q is not supported; use gzip or none", encoding)
	}

	results := []uploaded{}
	save := func(name string, content io.Reader) error {
		if name == "" {
			return invalid("a path is required")
		}
		path := acct.resolve(name)
		results = append(results, uploaded{Name: filepath.Base(path), Path: path, Type: "file", Metadata: metadata})
		return writeFile(acct, path, content, metadata)
	}
	path := r.URL.Query().Get("path")
	switch mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); mediaType {
	case "application/octet-stream":
		err = save(path, r.Body)
	case "multipart/form-data":
		err = eachFilePart(r, func(filename string, content io.Reader) error {
			if path != "" && len(results) > 0 {
				return invalid("several files cannot share the one path parameter; give each its path as its filename")
			}
			return save(cmp.Or(path, filename), content)
		})
	default:
		err = invalid("Content-Type must be multipart/form-data or application/octet-stream")
	}
	return results, err
}

func writeFile(acct account, path string, content io.Reader, metadata map[string]string) error {
	if err := acct.mkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	const flags = os.O_WRONLY | syscall.O_NONBLOCK
	f, err := os.OpenFile(path, flags|os.O_CREATE|os.O_EXCL, 0o644)
	if err == nil {
		err = f.Chown(acct.uid, acct.gid)
	} else if errors.Is(err, fs.ErrExist) {
		// With O_CREAT, the setting fs.protected_regular would refuse another user's file in /tmp.
		if f, err = os.OpenFile(path, flags|os.O_TRUNC, 0); errors.Is(err, fs.ErrNotExist) { // a link that leads nowhere yet
			f, err = os.OpenFile(path, flags|os.O_CREATE|os.O_TRUNC, 0o644)
		}
	}
	if errors.Is(err, syscall.EISDIR) {
		return invalid("path '%s' is a directory", path)
	}
	if err == nil {
		_, err = io.Copy(f, content)
	}
	if err == nil {
		err = replaceMetadata(path, metadata)
	}
	if f != nil {
		err = errors.Join(err, f.Close())
	}
	return err
}
