package mcpserver

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"agentenv/httpapi"
)

const (
	maxWrite = 8 << 20
	// maxImage is, in base64, within the 5 MB that models' APIs take.
	maxImage = 3 << 20
	// transferLimit ends the reading of a pipe or a device that never gets to the offset.
	transferLimit = time.Minute

	asText, asBase64, asImage = "text", "base64", "image"
)

var imageTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

// fileTools read and write files.
type fileTools struct{ *server }

func (t fileTools) register(box *toolbox) {
	most := int64(t.MaxOutput)
	add(box, tool{
		name: "read_file", title: "Read a file", effect: reads,
		rules:       rules{"path": notEmpty, "offset": atLeast(0), "length": between(utf8.UTFMax, most, most), "encoding": oneOf(asText, asBase64, asImage)},
		description: "Read a file of a sandbox, or a part of a long one. To list a folder or search in files, use run.",
	}, t.read)
	add(box, tool{
		name: "write_file", title: "Write a file", effect: replaces, rules: rules{"path": notEmpty, "encoding": oneOf(asText, asBase64)},
		description: "Create or replace a file in a sandbox, and make its folders.",
	}, t.write)
}

type fileArguments struct {
	target
	Path string `json:"path" jsonschema:"absolute, or relative to the user's home"`
}

// transfer makes one request about a file, and gives a successful answer to use.
func (t fileTools) transfer(ctx context.Context, in fileArguments, user string, header http.Header, body io.Reader, use func(*http.Response) error) error {
	method := http.MethodGet
	if body != nil {
		method = http.MethodPost
	}
	return t.waker.inside(ctx, in.SandboxID, transferLimit, func(s httpapi.Connection) error {
		ctx, cancel := context.WithTimeout(ctx, transferLimit)
		defer cancel()
		resp, err := t.api.Guest(s, header).Send(ctx, method, "/files?"+url.Values{"path": {in.Path}, "username": {user}}.Encode(), body)
		if err != nil {
			return adviseOnFile(err)
		}
		defer resp.Body.Close()
		return use(resp)
	})
}

// adviseOnFile is for the guest's statuses, which mean other things than the API's.
func adviseOnFile(err error) error {
	switch statusOf(err) {
	case http.StatusNotFound, http.StatusBadRequest:
		return advise(err, "Call run with ls -la to see what is there.")
	case http.StatusUnauthorized:
		return advise(err, "Leave user out, or name one that the sandbox has.")
	case http.StatusForbidden:
		return advise(err, "Choose another path, such as one in /tmp.")
	case http.StatusInsufficientStorage:
		return advise(err, "The sandbox's disk is full. Call run to delete some files.")
	case http.StatusRequestedRangeNotSatisfiable:
		return errPastEnd
	}
	return err
}

var errPastEnd = advise(errors.New("the file has nothing at that offset"), "Call again with a smaller offset.")

type readArguments struct {
	fileArguments
	Offset   int64  `json:"offset,omitempty" jsonschema:"the byte to start at"`
	Length   int    `json:"length,omitempty" jsonschema:"the most bytes to return"`
	Encoding string `json:"encoding,omitempty" jsonschema:"base64 is for a binary file, and image shows you a whole PNG, JPEG, GIF or WebP"`
}

type fileContent struct {
	Content    string `json:"content"`
	Size       *int64 `json:"size,omitempty" jsonschema:"of the whole file, if that is known"`
	NextOffset int64  `json:"next_offset,omitempty" jsonschema:"where to go on, if there is more"`

	image *mcp.ImageContent
}

func (c fileContent) attached() []mcp.Content {
	if c.image == nil {
		return nil
	}
	return []mcp.Content{c.image}
}

// part is some of a file.
type part struct {
	data []byte
	more bool
	size *int64
}

func (t fileTools) readPart(ctx context.Context, in fileArguments, offset int64, length int) (p part, err error) {
	header := http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", offset, uint64(offset)+uint64(length))}}
	err = t.transfer(ctx, in, "", header, nil, func(resp *http.Response) (err error) {
		_, total, _ := strings.Cut(resp.Header.Get("Content-Range"), "/")
		if size, err := strconv.ParseInt(total, 10, 64); err == nil {
			p.size = &size
		}
		if resp.StatusCode != http.StatusPartialContent { // a file without a size, as in /proc, comes from its start
			if _, err = io.CopyN(io.Discard, resp.Body, offset); errors.Is(err, io.EOF) {
				return errPastEnd
			} else if err != nil {
				return err
			}
		}
		p.data, err = io.ReadAll(io.LimitReader(resp.Body, int64(length)+1))
		return err
	})
	if p.more = len(p.data) > length; p.more {
		p.data = p.data[:length]
	} else if len(p.data) == 0 && offset > 0 {
		err = cmp.Or(err, errPastEnd)
	} else {
		p.size = new(offset + int64(len(p.data)))
	}
	return p, err
}

func (t fileTools) read(ctx context.Context, in readArguments) (out fileContent, err error) {
	switch in.Encoding {
	case asImage:
		return t.readImage(ctx, in)
	case asBase64:
		in.Length = min(in.Length, base64.StdEncoding.DecodedLen(t.MaxOutput))
	}
	p, err := t.readPart(ctx, in.fileArguments, in.Offset, in.Length)
	if err != nil {
		return out, err
	}
	if in.Encoding == asBase64 {
		out.Content = base64.StdEncoding.EncodeToString(p.data)
	} else {
		if p.more {
			p.data = wholeCharacters(p.data)
		}
		text := p.data
		if in.Offset > 0 {
			text = text[partialStart(text):]
		}
		if !utf8.Valid(text) || slices.Contains(text, 0) {
			return out, advise(fmt.Errorf("%s is not UTF-8 text; it looks like %s", in.Path, http.DetectContentType(text)),
				"Call again with the encoding base64 or image, or look at it with run.")
		}
		out.Content = string(text)
	}
	if out.Size = p.size; p.more {
		out.NextOffset = in.Offset + int64(len(p.data))
	}
	return out, nil
}

func (t fileTools) readImage(ctx context.Context, in readArguments) (out fileContent, err error) {
	if in.Offset != 0 || in.Length != t.MaxOutput {
		return out, advise(errors.New("an image is read whole"), "Call again without offset and length.")
	}
	p, err := t.readPart(ctx, in.fileArguments, 0, maxImage)
	kind := http.DetectContentType(p.data)
	switch {
	case err != nil:
		return out, err
	case !slices.Contains(imageTypes, kind):
		return out, advise(fmt.Errorf("%s is not a PNG, JPEG, GIF or WebP image; it looks like %s", in.Path, kind), "Convert it with run, or use another encoding.")
	case p.more:
		return out, advise(fmt.Errorf("%s has more than %d bytes", in.Path, maxImage), "Make a smaller copy with run.")
	}
	return fileContent{Size: p.size, image: &mcp.ImageContent{Data: p.data, MIMEType: kind}}, nil
}

type writeArguments struct {
	fileArguments
	Content  string `json:"content" jsonschema:"all of the file"`
	Encoding string `json:"encoding,omitempty" jsonschema:"of content; base64 is for a binary file"`
	User     string `json:"user,omitempty" jsonschema:"who owns a new file; by default the template's user"`
}

type written struct {
	Path string `json:"path"`
	Size int    `json:"size"`
}

func (t fileTools) write(ctx context.Context, in writeArguments) (out written, err error) {
	data := []byte(in.Content)
	if in.Encoding == asBase64 {
		if data, err = base64.StdEncoding.DecodeString(in.Content); err != nil {
			return out, advise(fmt.Errorf("content is not base64: %w", err), "Use the standard alphabet with padding, or the encoding text.")
		}
	}
	if len(data) > maxWrite {
		return out, advise(fmt.Errorf("content has %d bytes, and the limit is %d", len(data), maxWrite), "Write it in parts and join them with cat, or download it with run.")
	}
	out = written{in.Path, len(data)}
	err = t.transfer(ctx, in.fileArguments, in.User, http.Header{"Content-Type": {"application/octet-stream"}}, bytes.NewReader(data), func(resp *http.Response) error {
		var files []written
		if json.NewDecoder(io.LimitReader(resp.Body, minOutput)).Decode(&files) == nil && len(files) == 1 {
			out.Path = files[0].Path // which is absolute
		}
		return nil
	})
	return out, err
}
