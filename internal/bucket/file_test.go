package bucket

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/internal/localrpc"
)

// objects answers the three calls that files need. e2e/cluster has a real store.
type objects struct {
	sync.Map
	puts atomic.Int64
}

func (o *objects) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("ETag", `"0"`)
	if r.Method == http.MethodPut {
		content, _ := io.ReadAll(r.Body)
		o.Store(r.URL.Path, content)
		o.puts.Add(1)
	} else if content, found := o.Load(r.URL.Path); found {
		http.ServeContent(w, r, "", time.Now(), bytes.NewReader(content.([]byte)))
	} else {
		w.WriteHeader(http.StatusNotFound)
	}
}

func open(t *testing.T) (*Bucket, *objects, *httptest.Server) {
	o := new(objects)
	server := httptest.NewServer(o)
	t.Cleanup(server.Close)
	b, err := Open(Config{URL: server.URL, Bucket: "test", Region: "here"})
	if err != nil {
		t.Fatal(err)
	}
	return b, o, server
}

func (b *Bucket) reader(t *testing.T) func(File, []byte, int64) error {
	return func(chunk File, p []byte, off int64) error {
		content, _, err := b.Fetch(t.Context(), chunk)
		copy(p, content[min(off, int64(len(content))):])
		return err
	}
}

func TestAnyPartOfAnyFileComesBack(t *testing.T) {
	b, o, _ := open(t)
	source := rand.NewChaCha8([32]byte{1})
	r := rand.New(source)
	for _, size := range []int{0, 1, ChunkSize - 1, ChunkSize, ChunkSize + 1, 3 * ChunkSize, 3*ChunkSize + r.IntN(ChunkSize)} {
		content := make([]byte, size)
		_, _ = source.Read(content)
		f, err := b.Upload(t.Context(), bytes.NewReader(content), int64(size))
		var whole bytes.Buffer
		if err := errors.Join(err, b.Download(t.Context(), &whole, f), b.Check(t.Context(), f)); err != nil || !bytes.Equal(whole.Bytes(), content) {
			t.Fatalf("%d bytes came back as %d: %v", size, whole.Len(), err)
		}
		for range 8 {
			off := r.IntN(size + 1)
			p := make([]byte, r.IntN(size-off+1))
			if err := f.ReadAt(p, int64(off), b.reader(t)); err != nil || !bytes.Equal(p, content[off:][:len(p)]) {
				t.Fatalf("%d bytes at %d of %d differ: %v", len(p), off, size, err)
			}
		}
		if f.ReadAt(make([]byte, 1), int64(size), b.reader(t)) == nil {
			t.Errorf("a read past %d bytes succeeded", size)
		}
		before := o.puts.Load()
		if again, err := b.Upload(t.Context(), bytes.NewReader(content), int64(size)); again != f || err != nil || o.puts.Load() != before {
			t.Errorf("the same %d bytes were sent again: %v", size, err)
		}
	}
}

// TestAListThatNeedsAListOfItsOwn makes a file of 8 GiB out of two chunks.
func TestAListThatNeedsAListOfItsOwn(t *testing.T) {
	b, _, _ := open(t)
	upload := func(content []byte) File {
		f, err := b.Upload(t.Context(), bytes.NewReader(content), int64(len(content)))
		if err != nil {
			t.Fatal(err)
		}
		return f
	}
	const full = ChunkSize / len(Hash{})
	zeros, end := upload(make([]byte, ChunkSize)), upload([]byte("end"))
	f := File{upload(append(bytes.Repeat(zeros.Hash[:], full), end.Hash[:]...)).Hash, int64(full)*ChunkSize + 3}
	p := make([]byte, 4)
	if err := f.ReadAt(p, f.Size-4, b.reader(t)); err != nil || string(p) != "\x00end" {
		t.Errorf("got %q, %v", p, err)
	}
	counts := map[bool]int{}
	if err := b.Walk(t.Context(), f, func(_ File, ofList bool) error { counts[ofList]++; return nil }); err != nil || counts[false] != full+1 || counts[true] != 3 {
		t.Errorf("visited %v, %v", counts, err)
	}
}

func TestDamageAbsenceAndOutageAreToldApart(t *testing.T) {
	b, o, server := open(t)
	f, err := b.Upload(t.Context(), strings.NewReader("right"), 5)
	o.Store("/test/"+f.Hash.Key(), packer.EncodeAll([]byte("wrong"), nil))
	if _, _, failed := b.Fetch(t.Context(), f); err != nil || failed == nil || !strings.Contains(failed.Error(), "damaged") {
		t.Errorf("other content gave %v, %v", err, failed)
	}
	o.Clear()
	if _, _, err := b.Fetch(t.Context(), f); !errors.Is(err, fs.ErrNotExist) || b.Check(t.Context(), f) == nil {
		t.Errorf("no content gave %v", err)
	}
	server.Close()
	if _, _, err := b.Fetch(t.Context(), f); !errors.Is(err, localrpc.ErrOutage) {
		t.Errorf("no store gave %v", err)
	}
}

func TestAStubWithAnyByteChangedIsNone(t *testing.T) {
	f, path := File{Hash{1, 2, 3}, 1 << 40}, filepath.Join(t.TempDir(), "stub")
	for changed := range StubSize + 1 {
		content := f.Stub()
		if changed < StubSize {
			content[changed] ^= 1
		}
		err := os.WriteFile(path, content, 0o600)
		file, failed := os.Open(path)
		if err != nil || failed != nil {
			t.Fatal(err, failed)
		}
		if got, isStub := ReadStub(file); isStub != (changed == StubSize) || isStub && got != f {
			t.Errorf("with byte %d changed: %v, %v", changed, got, isStub)
		}
		file.Close()
	}
}
