package agent

import (
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"agentenv/internal/guest/envd"
)

// describer describes files. It remembers owners' names, which a listing would otherwise look up for each entry.
type describer struct{ users, groups map[uint32]string }

func newDescriber() describer { return describer{map[uint32]string{}, map[uint32]string{}} }

func nameOf(known map[uint32]string, id uint32, lookUp func(string) (string, error)) string {
	if known[id] == "" {
		known[id] = strconv.FormatUint(uint64(id), 10)
		if name, err := lookUp(known[id]); err == nil {
			known[id] = name
		}
	}
	return known[id]
}

func userName(uid string) (string, error) {
	u, err := user.LookupId(uid)
	if err != nil {
		return "", err
	}
	return u.Username, nil
}

func groupName(gid string) (string, error) {
	g, err := user.LookupGroupId(gid)
	if err != nil {
		return "", err
	}
	return g.Name, nil
}

// The protocol's timestamps, like JSON's, have years of four digits.
var earliest, latest = time.Date(1, 1, 1, 0, 0, 0, 0, time.UTC), time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)

func (d describer) describe(path string) (envd.Entry, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return envd.Entry{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	entry := envd.Entry{
		Name: info.Name(), Path: path, Size: info.Size(), Permissions: info.Mode().String(),
		Owner: nameOf(d.users, stat.Uid, userName), Group: nameOf(d.groups, stat.Gid, groupName),
		ModifiedTime: time.Unix(min(max(stat.Mtim.Sec, earliest.Unix()), latest.Unix()), stat.Mtim.Nsec).UTC(),
		IsSymlink:    info.Mode()&fs.ModeSymlink != 0, Metadata: readMetadata(path),
	}
	if entry.IsSymlink {
		if entry.SymlinkTarget, err = filepath.EvalSymlinks(path); err != nil { // a broken link
			entry.SymlinkTarget, _ = os.Readlink(path)
		} else if target, err := os.Stat(path); err == nil {
			info = target
		}
	}
	entry.Mode = uint32(info.Mode().Perm())
	switch {
	case info.IsDir():
		entry.Type = envd.TypeDirectory
	case info.Mode()&fs.ModeSymlink != 0:
		entry.Type = envd.TypeSymlink
	default:
		entry.Type = envd.TypeFile
	}
	return entry, nil
}
