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
	// maxWaitForImages is how long a read waits for the image service to come back.
	maxWaitForImages = 2 * time.Minute
	imageRetryDelay  = 100 * time.Millisecond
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
	// lastLogged is when a failure was last written to their consoles.
	lastLogged time.Time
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
			size: driveSize, cached: true, reads: &f.reads,
			read: func(interrupted <-chan struct{}, p []byte, off int64) error {
				err := f.read(ctx, interrupted, image, p, off)
				if err != nil && !errors.Is(err, syscall.EINTR) {
					f.logFailure(open, err)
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
	open.users = slices.Delete(open.users, i, i+1)
	if len(open.users) == 0 {
		open.close()
		delete(f.open, image)
	}
}

// logFailure writes the cause of a failed read to the log of every sandbox that has the image, at most once a second.
// A guest sees only an I/O error, and the kernel's cache hides which guest made the read.
func (f *imageFiles) logFailure(open *imageFile, cause error) {
	f.mu.Lock()
	var users []*console
	if time.Since(open.lastLogged) > time.Second {
		users = slices.Clone(open.users)
		open.lastLogged = time.Now()
	}
	f.mu.Unlock()
	for _, c := range users {
		_ = c.logFailure("a read of the image", cause)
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
	// Retry only while the image service is down. When a registry is down, the service does its own waiting.
	for waited := time.Duration(0); ; waited += imageRetryDelay {
		switch err := f.reader.ReadImage(ctx, image, p, off); {
		case err != nil && ctx.Err() != nil:
			return syscall.EINTR
		case !errors.Is(err, localrpc.ErrUnavailable) || waited >= maxWaitForImages:
			return err
		}
		time.Sleep(imageRetryDelay)
	}
}
