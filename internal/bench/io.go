package bench

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"agentenv/httpapi"
)

const (
	mib         = 1 << 20
	transferMiB = 32
	// noise has the guest make bytes that are not zeros, which would never be stored.
	noise = "head -c 4M /dev/urandom >/dev/shm/noise"
)

// writeScript writes some MiB of that noise to a file.
func writeScript(sizeMiB int, flags string) string {
	return fmt.Sprintf("for ((i = 0; i < %d; i++)); do dd if=/dev/shm/noise of=file bs=4M seek=$i conv=notrunc status=none %s || exit; done", sizeMiB/4, flags)
}

func (r *runner) transfer(s httpapi.Connection, method string, body []byte) error {
	req, err := http.NewRequestWithContext(r.ctx, method, "http://localhost/files?path=/dev/shm/transfer", bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header = r.header(s)
	req.Header.Set("Content-Type", "application/octet-stream")
	resp, err := r.HTTP.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	if resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s /files answered %s", method, resp.Status)
	}
	return err
}

func measureIO(t *steps) error {
	r := t.runner
	data := make([]byte, transferMiB*mib)
	_, _ = rand.Read(data) // never fails
	s, _ := t.create(nil)
	t.shell(s, noise)
	_ = t.rounds(r.Rounds, func() { t.report.addSplit("exec round trip", t.first(s)) })
	rate := func(name string, work func() error) {
		began := time.Now()
		t.do(work)
		t.report.add(name, "MiB/s", transferMiB/time.Since(began).Seconds())
	}
	return t.rounds(t.fewer(), func() {
		rate("file upload", func() error { return r.transfer(s, http.MethodPost, data) })
		rate("file download", func() error { return r.transfer(s, http.MethodGet, nil) })
		rate("direct disk write", func() error {
			_, err := r.shell(s, "dd if=/dev/shm/transfer of=file bs=4M oflag=direct status=none")
			return err
		})
		rate("direct disk read", func() error {
			_, err := r.shell(s, "dd if=file of=/dev/null bs=4M iflag=direct status=none")
			return err
		})
		t.shell(s, "rm file")
	})
}

func measureHostWrite(report *Report, dir string, sizeMiB int) error {
	f, err := os.CreateTemp(dir, "bench-")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	data := bytes.Repeat([]byte{1}, 4*mib)
	began := time.Now()
	for range sizeMiB / 4 {
		if _, err := f.Write(data); err != nil {
			return err
		}
	}
	err = f.Sync()
	report.addTime(hostWrite, time.Since(began))
	return err
}

const hostWrite = "baseline: write and sync 256 MiB on the host"

func measureWrites(t *steps) error {
	const buffered, direct, none = "pause after 256 MiB of buffered writes", "pause after 1 GiB of direct writes", "pause after no writes"
	r := t.runner
	defer t.report.compare(direct, none)
	defer t.report.compare(buffered, hostWrite)
	return t.rounds(t.fewer(), func() {
		for _, c := range [][2]string{{buffered, writeScript(256, "")}, {direct, writeScript(1024, "oflag=direct")}, {none, writeScript(4, "of=/dev/null")}} {
			s, _ := t.create(nil)
			t.shell(s, noise+" && "+c[1])
			// Pause at once, without settling first, so that the writes have no time to drain.
			t.do(func() error { took, err := r.act(s, "pause"); t.report.addSplit(c[0], took); return err })
			t.kill(s)
		}
		t.do(func() error { return errors.Join(r.settle(), measureHostWrite(t.report, r.DataDir, 256)) })
	})
}
