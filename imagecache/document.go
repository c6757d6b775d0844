package imagecache

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/klauspost/compress/zstd"

	"agentenv/internal/durable"
)

const formatVersion = 1

// Neither can fail with these options.
var (
	packer, _   = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(true))
	unpacker, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
)

// document is how every index is stored: versioned JSON in one zstd frame, which has a checksum.
type document struct {
	Version int             `json:"version"`
	Body    json.RawMessage `json:"body"`
}

func writeDocument(path string, body any) error {
	raw, err := json.Marshal(body)
	if err != nil {
		return err
	}
	data, err := json.Marshal(document{Version: formatVersion, Body: raw})
	if err != nil {
		return err
	}
	return durable.WriteFile(path, packer.EncodeAll(data, nil), 0o600)
}

func readDocument(path string, body any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var doc document
	if data, err = unpacker.DecodeAll(data, nil); err == nil {
		err = json.Unmarshal(data, &doc)
	}
	if err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	if err := durable.CheckVersion(path, doc.Version, formatVersion); err != nil {
		return err
	}
	return json.Unmarshal(doc.Body, body)
}
