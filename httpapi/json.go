package httpapi

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"reflect"
	"strings"
	"time"
)

const (
	maxBody     = 1 << 20
	bodyTimeout = 30 * time.Second
)

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	conn := http.NewResponseController(w)
	_ = conn.SetReadDeadline(time.Now().Add(bodyTimeout))
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, refuse(http.StatusRequestEntityTooLarge, "the body is larger than %d bytes", maxBody)
	} else if refusal, ok := errors.AsType[*Error](err); ok {
		return nil, refusal
	} else if err != nil {
		return nil, badRequest("read the body: %v", err)
	}
	// Left in place, the deadline would cancel a slow operation.
	_ = conn.SetReadDeadline(time.Time{})
	return data, nil
}

// readJSON reads a request's body, which may be empty. Unknown fields are ignored, as E2B's are.
func readJSON[T any](w http.ResponseWriter, r *http.Request) (body T, err error) {
	data, err := readBody(w, r)
	if len(bytes.TrimSpace(data)) == 0 {
		return body, err
	}
	err = json.Unmarshal(data, &body)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		what := cmp.Or(embedded.Replace(mismatch.Field), "the body")
		if number, _ := strings.CutPrefix(mismatch.Value, "number "); jsonKind(mismatch.Type) == wholeNumber && strings.Trim(number, "-0123456789") == "" {
			return body, badRequest("%s is out of range: %.40s", what, number)
		}
		return body, badRequest("%s must be %s, not %.40s", what, jsonKind(mismatch.Type), mismatch.Value)
	} else if err != nil {
		return body, badRequest("the body is not valid JSON: %v", err)
	}
	return body, nil
}

// decodeStrictly refuses unknown fields. raw may be empty.
func decodeStrictly[T any](raw json.RawMessage, what string) (value T, err error) {
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.DisallowUnknownFields()
	if len(raw) > 0 {
		if err := decoder.Decode(&value); err != nil {
			return value, badRequest("%s is not valid: %.200s", what, err.Error())
		}
	}
	return value, nil
}

// embedded takes out of a field's path the names that exist only in Go.
var embedded = strings.NewReplacer("sizes.", "", "retention.", "", "networkFields.", "", "copyOptions.", "")

const wholeNumber = "a whole number"

func jsonKind(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Slice:
		return "an array"
	case reflect.Map, reflect.Struct:
		return "an object"
	default:
		return wholeNumber
	}
}

// writeJSON always returns nil, so that a handler can end with it: a failed write means that the client has left.
func writeJSON(w http.ResponseWriter, status int, body any) error {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(bodyTimeout))
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
	return nil
}

func noContent(w http.ResponseWriter, err error) error {
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

// given reports whether an option has a value that asks for something.
func given(option json.RawMessage) bool {
	var value any
	_ = json.Unmarshal(option, &value) // absent stays nil
	switch v := value.(type) {
	case []any:
		return len(v) > 0
	case map[string]any:
		return len(v) > 0
	}
	return value != nil
}

// unsupported refuses an option, because a client cannot tell when one is ignored.
func unsupported(option string) *Error {
	return badRequest("agentenv does not support %s yet, and refuses it rather than ignore it", option)
}
