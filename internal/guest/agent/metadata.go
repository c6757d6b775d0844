package agent

import (
	"net/http"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	metadataHeader = "X-Metadata-"
	metadataXattr  = "user.e2b."
	// maxMetadata is the protocol's limit on the keys and values of one file.
	maxMetadata = 4096
)

func metadataFromHeader(header http.Header) (map[string]string, error) {
	metadata := map[string]string{}
	size := 0
	for name, values := range header {
		if key, ok := strings.CutPrefix(name, metadataHeader); ok {
			if key == "" || len(metadataXattr+key) > 255 {
				return nil, invalid("a metadata key must have 1 to %d bytes", 255-len(metadataXattr))
			}
			metadata[strings.ToLower(key)] = values[0]
			size += len(metadataXattr) + len(key) + len(values[0])
		}
	}
	if size > maxMetadata {
		return nil, invalid("metadata takes %d bytes, and the limit is %d", size, maxMetadata)
	}
	return metadata, nil
}

// readMetadata returns nil for a file that has none or whose filesystem cannot have any.
func readMetadata(path string) map[string]string {
	size, err := unix.Listxattr(path, nil)
	if err != nil || size == 0 {
		return nil
	}
	names := make([]byte, size)
	if size, err = unix.Listxattr(path, names); err != nil {
		return nil
	}
	metadata := map[string]string{}
	value := make([]byte, maxMetadata)
	for name := range strings.SplitSeq(string(names[:size]), "\x00") {
		if key, ok := strings.CutPrefix(name, metadataXattr); ok {
			if n, err := unix.Getxattr(path, name, value); err == nil {
				metadata[key] = string(value[:n])
			}
		}
	}
	return metadata
}

func replaceMetadata(path string, metadata map[string]string) error {
	for key := range readMetadata(path) {
		if err := unix.Removexattr(path, metadataXattr+key); err != nil {
			return err
		}
	}
	for key, value := range metadata {
		if err := unix.Setxattr(path, metadataXattr+key, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}
