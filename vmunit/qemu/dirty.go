package qemu

import (
	"context"
	"io"

	"agentenv/vmunit"
)

// maxWrite is the most bytes in one write.
const maxWrite = 1 << 20

// copyDirtyPages writes each page that the guest has changed since QEMU started.
func copyDirtyPages(ctx context.Context, pid int, out io.WriterAt) error {
	memory, err := vmunit.OpenMemory(pid, vmunit.MemoryPath)
	if err != nil {
		return err
	}
	defer memory.Close()
	dirty, err := memory.Changed(memory.All())
	if err != nil {
		return err
	}
	buf := make([]byte, maxWrite)
	for _, r := range dirty {
		for at := r.Offset; at < r.End() && ctx.Err() == nil; at += maxWrite {
			run := buf[:min(maxWrite, r.End()-at)]
			if _, err := memory.ReadAt(run, at); err != nil {
				return err
			}
			if _, err := out.WriteAt(run, at); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}
