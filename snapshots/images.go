package snapshots

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"agentenv/internal/localrpc"
)

const (
	// imagePatience is how long a read waits for the image service to come back.
	imagePatience   = 2 * time.Minute
	imageRetryDelay = 100 * time.Millisecond
)

// imageFiles shows each image in use as one inode, so that VMs share its cached blocks.
type imageFiles struct {
	mount  *mount
	reader ImageReader
	reads  atomic.Int64

	mu   sync.Mutex
	open map[string]*imageFile
}

type imageFile struct {
	node  *node
	users int
	// close ends the reads that still wait, which would keep a killed VMM from exiting.
	close context.CancelFunc
}

// link shows an image in dir. The empty ID is a drive of zeros.
func (f *imageFiles) link(dir *node, name, image string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	open := f.open[image]
	if open == nil {
		ctx, cancel := context.WithCancel(context.Background())
		open = &imageFile{close: cancel, node: f.mount.newFile(&file{
			size:   func() int64 { return DriveSize },
			read:   func(cancel <-chan struct{}, p []byte, off int64) error { return f.read(ctx, cancel, image, p, off) },
			cached: true, reads: &f.reads,
		})}
		f.open[image] = open
	}
	open.users++
	f.mount.link(dir, name, open.node)
}

func (f *imageFiles) release(image string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	open := f.open[image]
	if open.users--; open.users == 0 {
		open.close()
		delete(f.open, image)
	}
}

func (f *imageFiles) read(ctx context.Context, interrupted <-chan struct{}, image string, p []byte, off int64) error {
	if image == "" {
		clear(p)
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, imagePatience)
	defer cancel()
	for {
		err := f.reader.ReadImage(ctx, image, p, off)
		if !errors.Is(err, localrpc.ErrUnavailable) {
			return err
		}
		select {
		case <-time.After(imageRetryDelay):
		case <-interrupted:
			return syscall.EINTR
		case <-ctx.Done():
			return fmt.Errorf("read image %s: %w", image, err)
		}
	}
}
