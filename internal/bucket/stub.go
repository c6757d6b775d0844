package bucket

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
)

// A stub stands on a host's disk in place of a file that the bucket has: stubMagic with its version, the file's hash and size, and a CRC.
const (
	stubMagic = "AENVSTUB\x01\x00\x00\x00"
	// StubSize is a size that no layer or tar has.
	StubSize = int64(len(stubMagic) + len(Hash{}) + 8 + crc32.Size)
)

// Stub returns the content of the file's stub.
func (f File) Stub() []byte {
	stub := binary.LittleEndian.AppendUint64(append([]byte(stubMagic), f.Hash[:]...), uint64(f.Size))
	return binary.LittleEndian.AppendUint32(stub, crc32.ChecksumIEEE(stub))
}

// ReadStub returns what an open file stands for, if it is a stub and whole.
func ReadStub(file *os.File) (f File, isStub bool) {
	var stub [StubSize + 1]byte
	if n, _ := file.ReadAt(stub[:], 0); int64(n) != StubSize {
		return f, false
	}
	rest := stub[len(stubMagic):]
	f = File{Hash(rest), int64(binary.LittleEndian.Uint64(rest[len(f.Hash):]))}
	return f, bytes.Equal(f.Stub(), stub[:StubSize])
}

// Patience says what a read does about chunks that the host's cache lacks.
type Patience int

// The kinds of patience.
const (
	// Wait outlasts an outage. It is for a guest, which would not survive a failure.
	Wait Patience = iota
	Try
	CachedOnly
)

// Read asks for a part of a file.
type Read struct {
	File     File     `json:"file"`
	Offset   int64    `json:"offset"`
	Patience Patience `json:"patience"`
}
