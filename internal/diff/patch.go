package diff

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/aymanbagabas/go-udiff"
	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/overlay"
)

// maxPatchInput bounds the content that is read for one diff.
const maxPatchInput = 32 << 20

// Patch is a change as git apply reads it, or else the reason why it has none. Both are empty where content is not at issue.
type Patch struct{ Text, Missing string }

func isText(content []byte) bool { return utf8.Valid(content) && !bytes.Contains(content, []byte{0}) }

// Patches returns one for each change. Its paths are relative to the folder root, or to its own folder if root is that file.
func Patches(ctx context.Context, from, to Tree, changes []Change, root string) ([]Patch, error) {
	patches, room := make([]Patch, len(changes)), int64(maxPatchInput)
	var wanted [2][]*overlay.File
	for i, c := range changes {
		var size [2]int64
		sides := [2]*overlay.File{c.Old, c.New}
		for side, f := range sides {
			if isRegular(f) {
				size[side] = max(f.Size, 0)
			}
		}
		switch {
		case c.Kind == Renamed || c.Kind == Changed && !slices.Contains(c.What, "content") && !slices.Contains(c.What, "type"):
		case max(size[before], size[after]) > guest.MaxRead:
			patches[i].Missing = "too large"
		case size[before]+size[after] > room:
			patches[i].Missing = "beyond the limit of one diff"
		default:
			room -= size[before] + size[after]
			for side, f := range sides {
				if size[side] > 0 {
					wanted[side] = append(wanted[side], f)
				}
			}
		}
	}
	read, err := both(ctx, func(ctx context.Context, side int) ([][]byte, error) {
		return [2]Tree{from, to}[side].Read(ctx, pathsOf(wanted[side]))
	})
	if err != nil {
		return nil, err
	}
	contents := map[*overlay.File][]byte{}
	for side := range wanted {
		for i, f := range wanted[side] {
			contents[f] = read[side][i][:min(f.Size, int64(len(read[side][i])))]
		}
	}
	for i, c := range changes {
		if patches[i].Missing == "" && ctx.Err() == nil {
			patches[i] = patchOf(c, contents, root)
		}
	}
	return patches, ctx.Err()
}

// gitMode is empty for what git does not keep.
func gitMode(f *overlay.File) string {
	switch {
	case f == nil:
		return ""
	case f.Type() == unix.S_IFLNK:
		return "120000"
	case f.Type() != unix.S_IFREG:
		return ""
	case f.Mode&0o100 != 0:
		return "100755"
	}
	return "100644"
}

// gitName quotes a name as git does, so that no name can pass for a line of the patch.
func gitName(prefix string, f *overlay.File, root string) string {
	name := string(f.Path)
	if name == root {
		name = name[strings.LastIndex(name, "/"):]
	} else {
		name = strings.TrimPrefix(name, root)
	}
	name = prefix + strings.TrimPrefix(name, "/")
	var quoted strings.Builder
	for _, b := range []byte(name) {
		if b <= ' ' || b > '~' || b == '"' || b == '\\' {
			fmt.Fprintf(&quoted, `\%03o`, b)
		} else {
			quoted.WriteByte(b)
		}
	}
	if quoted.Len() == len(name) {
		return name
	}
	return `"` + strings.ReplaceAll(quoted.String(), `\040`, " ") + `"`
}

func patchOf(c Change, contents map[*overlay.File][]byte, root string) Patch {
	a, b := c.Old, c.New
	if gitMode(a) == "" {
		a = nil
	}
	if gitMode(b) == "" {
		b = nil
	}
	if a != nil && b != nil && a.Type() != b.Type() {
		gone, come := patchOf(Change{Old: a}, contents, root), patchOf(Change{New: b}, contents, root)
		if gone.Missing != "" || come.Missing != "" {
			return Patch{Missing: "binary"}
		}
		return Patch{Text: gone.Text + come.Text}
	}
	var header string
	var text [2][]byte
	labels := [2]string{"/dev/null", "/dev/null"}
	for side, f := range [2]*overlay.File{a, b} {
		if f != nil {
			text[side], labels[side] = slices.Concat(contents[f], f.Target), gitName([2]string{"a/", "b/"}[side], f, root)
		}
	}
	switch {
	case !isText(text[before]) || !isText(text[after]):
		return Patch{Missing: "binary"}
	case a == nil && b == nil:
		return Patch{}
	case a == nil:
		a, header = b, "new file mode "+gitMode(b)+"\n"
	case b == nil:
		b, header = a, "deleted file mode "+gitMode(a)+"\n"
	case gitMode(a) != gitMode(b):
		header = "old mode " + gitMode(a) + "\nnew mode " + gitMode(b) + "\n"
	}
	if c.Kind == Renamed {
		header += "similarity index 100%\nrename from " + gitName("", a, root) + "\nrename to " + gitName("", b, root) + "\n"
	}
	body := header + udiff.Unified(labels[before], labels[after], string(text[before]), string(text[after]))
	if body == "" {
		return Patch{}
	}
	return Patch{Text: "diff --git " + gitName("a/", a, root) + " " + gitName("b/", b, root) + "\n" + body}
}
