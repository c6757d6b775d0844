package kernel

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"agentenv/internal/durable"
)

// InitramfsFile is the name that WriteInitramfs gives its result in a prepared folder.
const InitramfsFile = "initramfs"

// AgentID identifies a build of the agent.
func AgentID(agent string) (string, error) { return fileID(agent) }

// WriteInitramfs packs the agent, as init, with the boot modules of the prepared kernel in dir.
func WriteInitramfs(dir, agent string) error {
	program, err := os.ReadFile(agent)
	if err != nil {
		return fmt.Errorf("read the guest agent: %w", err)
	}
	var archive cpio
	archive.add("init", syscall.S_IFREG|0o755, program)
	archive.add("modules", syscall.S_IFDIR|0o755, nil)
	files, err := os.ReadDir(filepath.Join(dir, bootModulesDir))
	if err != nil {
		return err
	}
	for _, file := range files {
		data, err := os.ReadFile(filepath.Join(dir, bootModulesDir, file.Name()))
		if err != nil {
			return err
		}
		archive.add("modules/"+file.Name(), syscall.S_IFREG|0o644, data)
	}
	archive.add("TRAILER!!!", 0, nil)
	return durable.WriteFile(filepath.Join(dir, InitramfsFile), archive.Bytes(), 0o644)
}

// cpio writes the "newc" format. The kernel's built-in archive already has /dev/console.
type cpio struct {
	bytes.Buffer
	inodes int
}

func (c *cpio) add(name string, mode int, data []byte) {
	c.inodes++
	c.WriteString("070701")
	// inode, mode, uid, gid, links, mtime, size, four device numbers, name length, checksum
	for _, field := range []int{c.inodes, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(c, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		c.Write(part)
		c.Write(make([]byte, -c.Len()&3))
	}
}
