package imagecache

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/klauspost/compress/zstd"

	"agentenv/imagecache/bounded"
	"agentenv/internal/durable"
)

const (
	formatVersion = 1
	maxDocument   = 2 << 30
)

// Neither can fail with these options.
var (
	packer, _   = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(true))
	unpacker, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxDocument))
)

// stateFiles are the pins, the logins and the settings.
var stateFiles = durable.NewKind("pin")

// document is how every index is stored: versioned JSON in one zstd frame, which has a checksum.
type document struct {
	Version int `json:"version"`
	Body    any `json:"body"`
}

func encodeDocument(body any) ([]byte, error) {
	data, err := json.Marshal(document{formatVersion, body})
	return packer.EncodeAll(data, nil), err
}

func putDocument(folder *bounded.Folder, name string, body any) error {
	data, err := encodeDocument(body)
	if err != nil {
		return err
	}
	return folder.Put(name, bounded.Index, data)
}

func writeDocument(path string, body any) error {
	data, err := encodeDocument(body)
	if err != nil {
		return err
	}
	return stateFiles.WriteFile(path, data, 0o600)
}

func readDocument(path string, body any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return decodeDocument(path, data, body)
}

func decodeDocument(path string, data []byte, body any) error {
	doc := document{Body: body}
	data, err := unpacker.DecodeAll(data, nil)
	if err == nil {
		err = json.Unmarshal(data, &doc)
	}
	if err != nil && doc.Version <= formatVersion {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return durable.CheckVersion(path, doc.Version, formatVersion)
}
