package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest/modules"
)

func modulesDir() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only on a bad pointer
	return "/lib/modules/" + unix.ByteSliceToString(name.Release[:])
}

func loadModule(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	flags := unix.MODULE_INIT_COMPRESSED_FILE
	if strings.HasSuffix(path, ".ko") {
		flags = 0
	}
	if err := unix.FinitModule(int(f.Fd()), "", flags); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("load %s: %w", path, err)
	}
	return nil
}

// Modprobe loads a module that the kernel asks for. The agent does this itself because most images have no modprobe.
func Modprobe(name string) error {
	files, err := modules.Resolve(os.DirFS(modulesDir()), name)
	for _, file := range files {
		err = errors.Join(err, loadModule(filepath.Join(modulesDir(), file)))
	}
	return err
}
