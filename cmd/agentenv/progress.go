package main

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/term"
)

// step reports one piece of long work on standard error, with a running clock on a terminal.
func step(title string, work func() error) error {
	began, done := time.Now(), make(chan error)
	go func() { done <- work() }()
	var tick <-chan time.Time
	overwrite := ""
	if term.IsTerminal(int(os.Stderr.Fd())) {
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
