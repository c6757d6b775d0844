package snapshots

import (
	"context"
	"errors"
	"slices"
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
	node *node
	// close ends the reads that still wait, which would keep a killed VMM from exiting.
	close context.CancelFunc
	// users has the console of each VM that has the image, once for each drive. It is guarded by imageFiles.mu.
	users []*console
	// told is when they last heard of a failure.
	told time.Time
}

// link shows an image in a slot. The empty ID is a drive of zeros.
func (f *imageFiles) link(sl *slot, name, image string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	open := f.open[image]
	if open == nil {
		ctx, cancel := context.WithCancel(context.Background())
		open = &imageFile{close: cancel}
		open.node = f.mount.newFile(&file{
			size: func() int64 { return DriveSize }, cached: true, reads: &f.reads,
			read: func(interrupted <-chan struct{}, p []byte, off int64) error {
				err := f.read(ctx, interrupted, image, p, off)
				if err != nil && !errors.Is(err, syscall.EINTR) {
					f.tell(open, err)
				}
				return err
			},
		})
		f.open[image] = open
	}
	open.users = append(open.users, sl.console)
	f.mount.link(sl.imageDir, name, open.node)
}

func (f *imageFiles) release(sl *slot, image string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	open := f.open[image]
	i := slices.Index(open.users, sl.console)
	if open.users = slices.Delete(open.users, i, i+1); len(open.users) == 0 {
		open.close()
		delete(f.open, image)
	}
}

// tell puts the cause of a failed read into the sandboxes' logs. A guest learns only that there was an I/O error,
// and the kernel's cache hides which of them asked.
func (f *imageFiles) tell(open *imageFile, cause error) {
	f.mu.Lock()
	var users []*console
	if time.Since(open.told) > time.Second {
		users, open.told = slices.Clone(open.users), time.Now()
	}
	f.mu.Unlock()
	for _, c := range users {
		_ = c.explain("a read of the image", cause)
	}
}

func (f *imageFiles) read(ctx context.Context, interrupted <-chan struct{}, image string, p []byte, off int64) error {
	if image == "" {
		clear(p)
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-interrupted:
			cancel()
		case <-ctx.Done():
		}
	}()
	// Only the service's absence counts. It has a limit of its own on waiting for a registry.
	for waited := time.Duration(0); ; waited += imageRetryDelay {
		switch err := f.reader.ReadImage(ctx, image, p, off); {
		case err != nil && ctx.Err() != nil:
			return syscall.EINTR
		case !errors.Is(err, localrpc.ErrUnavailable) || waited >= imagePatience:
			return err
		}
		time.Sleep(imageRetryDelay)
	}
}
