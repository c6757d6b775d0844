package cli

import (
	"fmt"
	"io"
	"os"
	"time"

	"agentenv/internal/daemon"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// withBar draws, on a terminal, how much of r has been read, out of about size bytes or -1. Closing the result removes the bar.
func withBar(r io.ReadCloser, title string, size int64) io.ReadCloser {
	if !isTerminal(os.Stderr) || size == 0 {
		return r
	}
	return &barReader{r, progressbar.NewOptions64(size,
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription(title), progressbar.OptionShowBytes(true),
		progressbar.OptionShowCount(), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish(),
		progressbar.OptionSetRenderBlankState(true), progressbar.OptionUseIECUnits(true), progressbar.OptionSetWidth(20))}
}

type barReader struct {
	io.ReadCloser
	bar *progressbar.ProgressBar
}

func (r *barReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	_ = r.bar.Add(n) // a stream is a little longer than its content
	return n, err
}

func (r *barReader) Close() error {
	_ = r.bar.Finish()
	return r.ReadCloser.Close()
}

// step reports one piece of long work on standard error, with a running clock on a terminal.
func step(title string, work func() error) error {
	daemon.Notify("STATUS=" + title)
	began, done := time.Now(), make(chan error)
	go func() { done <- work() }()
	var tick <-chan time.Time
	overwrite := ""
	if isTerminal(os.Stderr) {
		tick, overwrite = time.Tick(time.Second), "\r\x1b[K"
		fmt.Fprintf(os.Stderr, "%s...", title)
	} else {
		fmt.Fprintf(os.Stderr, "%s...\n", title)
	}
	for {
		select {
		case <-tick:
			fmt.Fprintf(os.Stderr, "%s%s... %.0f s", overwrite, title, time.Since(began).Seconds())
		case err := <-done:
			outcome := "done in"
			if err != nil {
				outcome = "failed after"
			}
			fmt.Fprintf(os.Stderr, "%s%s: %s %.1f s\n", overwrite, title, outcome, time.Since(began).Seconds())
			return err
		}
	}
}
