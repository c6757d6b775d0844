package agent

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest/envd"
)

const (
	outputChunk = 32 << 10
	// maxBuffered is the most that a pipe can hold.
	maxBuffered = 1 << 20
)

// openStreams starts the pumps and returns the child's stdin, stdout and stderr, which the caller must close even after an error.
// They belong to the command's user, who could otherwise not reopen them through /dev/stdout.
func (p *process) openStreams(req *envd.StartRequest, acct account) (childEnds []*os.File, err error) {
	if req.PTY != nil {
		return p.openTerminal(req.PTY, acct)
	}
	var in *os.File
	if req.Stdin != nil && !*req.Stdin {
		in, err = os.Open(os.DevNull)
	} else {
		in, p.stdin, err = os.Pipe()
		if err == nil {
			err = in.Chown(acct.uid, acct.gid)
		}
	}
	childEnds = append(childEnds, in)
	if err != nil {
		return childEnds, err
	}
	for _, wrap := range []func([]byte) envd.Output{
		func(b []byte) envd.Output { return envd.Output{Stdout: b} },
		func(b []byte) envd.Output { return envd.Output{Stderr: b} },
	} {
		r, w, err := os.Pipe()
		if err != nil {
			return childEnds, err
		}
		p.pump(r, wrap)
		childEnds = append(childEnds, w)
		if err := w.Chown(acct.uid, acct.gid); err != nil {
			return childEnds, err
		}
	}
	return childEnds, nil
}

func (p *process) openTerminal(want *envd.Terminal, acct account) ([]*os.File, error) {
	blocking, child, err := pty.Open()
	if err != nil {
		return nil, err
	}
	defer blocking.Close()
	childEnds := []*os.File{child, child, child}
	hold, err := unix.FcntlInt(child.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return childEnds, err
	}
	p.terminalHold = os.NewFile(uintptr(hold), "pts")
	// A non-blocking copy waits in the poller rather than in a thread, and honours deadlines.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return childEnds, err
	}
	err = unix.SetNonblock(fd, true)
	p.terminal = os.NewFile(uintptr(fd), "ptmx")
	p.pump(p.terminal, func(b []byte) envd.Output { return envd.Output{PTY: b} })
	return childEnds, errors.Join(err, child.Chown(acct.uid, -1), useUTF8(fd), p.resize(want))
}

// useUTF8 has a backspace erase a whole character.
func useUTF8(terminal int) error {
	modes, err := unix.IoctlGetTermios(terminal, unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8
	return unix.IoctlSetTermios(terminal, unix.TCSETS, modes)
}

func (p *process) resize(want *envd.Terminal) error {
	if p.terminal == nil {
		return errNoTerminal
	}
	conn, err := p.terminal.SyscallConn()
	if err != nil {
		return err
	}
	size := &unix.Winsize{Col: want.Size.Cols, Row: want.Size.Rows}
	closedErr := conn.Control(func(fd uintptr) { err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, size) })
	return errors.Join(closedErr, err)
}

// pump hands a stream's output to the listeners, and keeps some of it for those that come later. A read deadline asks
// it to hand over what the stream holds by then and be done. It still reads on, so that a daemon gets no SIGPIPE.
func (p *process) pump(stream *os.File, wrap func([]byte) envd.Output) {
	p.outputs = append(p.outputs, stream)
	p.pumps.Add(1)
	done := sync.OnceFunc(p.pumps.Done)
	deliver := func(data []byte) { p.deliver(wrap(bytes.Clone(data))) }
	go func() {
		defer done()
		defer stream.Close()
		// Most commands print little, and hundreds may be open at once.
		buf := make([]byte, 1<<10)
		for {
			n, err := stream.Read(buf)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				_ = stream.SetReadDeadline(time.Time{})
				readBuffered(stream, buf, deliver)
				deliver = func([]byte) {}
				done()
				continue
			}
			if err != nil {
				return
			}
			deliver(buf[:n])
			if n == len(buf) && n < outputChunk {
				buf = make([]byte, outputChunk)
			}
		}
	}()
}

// readBuffered reads a non-blocking stream until it is empty, or has given more than it can have held at the start.
func readBuffered(stream *os.File, buf []byte, deliver func([]byte)) {
	conn, err := stream.SyscallConn()
	if err != nil {
		return
	}
	for total := 0; total < maxBuffered; {
		n := 0
		_ = conn.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buf) })
		if n <= 0 {
			return
		}
		deliver(buf[:n])
		total += n
	}
}

func (p *process) deliver(output envd.Output) {
	p.mu.Lock()
	p.output.Add(output.At(p.output.Total))
	listeners, end := slices.Collect(maps.Keys(p.listeners)), p.output.Total
	p.mu.Unlock()
	for _, l := range listeners {
		select {
		case l.output <- output:
			p.mu.Lock()
			p.delivered = max(p.delivered, end)
			p.mu.Unlock()
		case <-l.gone:
		}
	}
}

func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close() // nil and repeated files are refused harmlessly
	}
}
