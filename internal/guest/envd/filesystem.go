package envd

import (
	"strings"
	"time"
)

// Archive is our own route, which sends (GET) or takes (POST) a file or folder in the form of package tarcopy.
// Its parameters are path, username and, for POST, name.
const (
	Archive           = "/agentenv/v1/archive"
	ArchiveSizeHeader = "X-Content-Size"
)

// NamesFolder reports whether a destination asks for a folder to copy into, even if there is none yet.
func NamesFolder(path string) bool { return strings.HasSuffix(path, "/") }

// The procedures of the filesystem service.
const (
	FilesystemStat          = "/filesystem.Filesystem/Stat"
	FilesystemMakeDir       = "/filesystem.Filesystem/MakeDir"
	FilesystemMove          = "/filesystem.Filesystem/Move"
	FilesystemListDir       = "/filesystem.Filesystem/ListDir"
	FilesystemRemove        = "/filesystem.Filesystem/Remove"
	FilesystemWatchDir      = "/filesystem.Filesystem/WatchDir"
	FilesystemCreateWatcher = "/filesystem.Filesystem/CreateWatcher"
	FilesystemWatcherEvents = "/filesystem.Filesystem/GetWatcherEvents"
	FilesystemRemoveWatcher = "/filesystem.Filesystem/RemoveWatcher"
)

// PathRequest is the request of each call on one path. Every call reads only its own fields.
type PathRequest struct {
	Path  string `json:"path"`
	Depth uint32 `json:"depth"`

	Recursive          bool `json:"recursive"`
	IncludeEntry       bool `json:"includeEntry"`
	AllowNetworkMounts bool `json:"allowNetworkMounts"`
}

// MoveRequest renames a file or directory.
type MoveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

// The types of an Entry.
const (
	TypeFile      = "FILE_TYPE_FILE"
	TypeDirectory = "FILE_TYPE_DIRECTORY"
	TypeSymlink   = "FILE_TYPE_SYMLINK"
)

// Entry describes a file. A symbolic link has the type and mode of its target, if that exists.
type Entry struct {
	Name          string            `json:"name"`
	Type          string            `json:"type"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

// EntryResponse is the answer to Stat, MakeDir and Move.
type EntryResponse struct {
	Entry Entry `json:"entry"`
}

// ListDirResponse has the entries depth first, in the order of their names.
type ListDirResponse struct {
	Entries []Entry `json:"entries"`
}

// FileEvent is a change below a watched directory, to which its name is relative.
type FileEvent struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *Entry `json:"entry,omitempty"`
}

// WatchResponse is one message of WatchDir. Exactly one field is set.
type WatchResponse struct {
	Start      *Empty     `json:"start,omitempty"`
	Filesystem *FileEvent `json:"filesystem,omitempty"`
	Keepalive  *Empty     `json:"keepalive,omitempty"`
}

// Watcher names a watch that its client polls.
type Watcher struct {
	ID string `json:"watcherId"`
}

// WatcherEvents are the events since the last poll.
type WatcherEvents struct {
	Events []FileEvent `json:"events"`
}
