// Package envd has the messages of E2B's envd protocol, which is Connect with JSON only, and a small client.
package envd

import (
	"encoding/json"
	"fmt"
	"slices"

	"connectrpc.com/connect"
)

// MaxMessage bounds one request or event. Files travel over /files instead.
const MaxMessage = 32 << 20

// jsonCodec lets Connect carry plain structs. That keeps generated protobuf code out of the agent, whose size adds to the page faults of every restore.
type jsonCodec string

func (c jsonCodec) Name() string                     { return string(c) }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

// HandlerOptions configures a handler of this protocol.
func HandlerOptions() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(jsonCodec("json")),
		connect.WithCodec(jsonCodec("json; charset=utf-8")),
		connect.WithCompression("gzip", nil, nil), // the SDKs offer compression that they cannot read in streams
		connect.WithReadMaxBytes(MaxMessage),
	)
}

// Empty is a message without fields.
type Empty struct{}

// decodeEnum reads an enum by name or by number, as protobuf's JSON mapping allows.
func decodeEnum(data []byte, names []string) (int, error) {
	var number int
	if json.Unmarshal(data, &number) == nil {
		return number, nil
	}
	var name string
	if json.Unmarshal(data, &name) == nil && name != "" {
		number = slices.Index(names, name)
		if number >= 0 {
			return number, nil
		}
	}
	return 0, fmt.Errorf("unknown enum value %s", data)
}
