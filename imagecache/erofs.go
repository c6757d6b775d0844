package imagecache

import (
	"archive/tar"
	"cmp"
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"strings"
	"syscall"

	"agentenv/internal/localrpc"
)

// This file lays a tree out as an uncompressed EROFS filesystem: all metadata first, then each
// file's content in whole blocks, which are not stored but mapped to the layers.
// It is our own because go-erofs cannot write hard links.

const (
	blockBits = 12
	blockSize = 1 << blockBits
	// maxBlocks keeps an image within the fixed size of a drive.
	maxBlocks = 1 << (40 - blockBits)

	erofsMagic      = 0xe0f5e1e2
	superblockAt    = 1024
	superblockSize  = 128
	inodeSize       = 64
	inodeAlign      = 32 // an inode's number is its offset in these units
	direntSize      = 12
	xattrHeaderSize = 12
	maxXattrBytes   = 128 << 10

	formatExtended = 1
	layoutInline   = 2 << 1 // the data follows the inode
)

var le = binary.LittleEndian

// fileKinds gives the mode bits and the directory entry type for each tar type.
var fileKinds = map[byte]struct {
	mode   uint16
	dirent byte
}{
	tar.TypeReg: {syscall.S_IFREG, 1}, tar.TypeDir: {syscall.S_IFDIR, 2}, tar.TypeChar: {syscall.S_IFCHR, 3},
	tar.TypeBlock: {syscall.S_IFBLK, 4}, tar.TypeFifo: {syscall.S_IFIFO, 5}, tar.TypeSymlink: {syscall.S_IFLNK, 7},
}

var xattrPrefixes = []struct {
	prefix string
	index  byte
}{{"user.", 1}, {"system.posix_acl_access", 2}, {"system.posix_acl_default", 3}, {"trusted.", 4}, {"security.", 6}}

// extent maps one file's content from the drive to a layer's tar.
type extent struct {
	At     int64 `json:"a"` // offset in the drive
	Layer  int   `json:"l"`
	Offset int64 `json:"o"`
	Size   int64 `json:"s"`
}

// placed is an inode with its place in the filesystem.
type placed struct {
	*inode
	names   []string // a directory's entries, sorted, with "." and ".."
	parent  *placed
	links   uint32
	xattrs  []byte
	size    int64
	at      int64 // of the inode
	inline  bool
	dataBlk int64
}

func alignUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// layOut returns a tree's metadata and the extents that follow it, in ascending order.
func layOut(t *tree) (metadata []byte, extents []extent, err error) {
	order, byInode := flatten(t)
	end := int64(superblockAt + superblockSize)
	for _, p := range order {
		if p.xattrs, err = encodeXattrs(p.entry); err != nil {
			return nil, nil, err
		}
		p.size = p.Size
		if p.Type != tar.TypeReg {
			p.size = int64(len(p.content(byInode)))
		}
		need := int64(inodeSize + len(p.xattrs))
		p.inline = p.Type != tar.TypeReg && p.size > 0 && need+p.size <= blockSize
		if p.inline {
			need += p.size
		}
		if end%blockSize+need > blockSize { // inline data may not cross a block
			end = alignUp(end, blockSize)
		}
		p.at = end
		end = alignUp(end+need, inodeAlign)
	}
	end = alignUp(end, blockSize)
	allocate := func(p *placed) {
		p.dataBlk = end / blockSize
		end += alignUp(p.size, blockSize)
	}
	var files []*placed
	for _, p := range order {
		switch {
		case p.size == 0 || p.inline:
		case p.Type == tar.TypeReg:
			files = append(files, p)
		default:
			allocate(p)
		}
	}
	metadata = make([]byte, end)

	// In the layers' own order, a guest's read-ahead is sequential there too.
	slices.SortFunc(files, func(a, b *placed) int { return cmp.Or(a.layer-b.layer, cmp.Compare(a.Offset, b.Offset)) })
	for _, p := range files {
		extents = append(extents, extent{At: end, Layer: p.layer, Offset: p.Offset, Size: p.size})
		allocate(p)
	}
	if end/blockSize > maxBlocks {
		return nil, nil, localrpc.Invalid("the image is larger than 1 TiB")
	}

	for i, p := range order {
		p.write(metadata, uint32(i+1), p.content(byInode))
	}
	super := metadata[superblockAt:]
	le.PutUint32(super[0:], erofsMagic)
	super[12] = blockBits
	le.PutUint16(super[14:], uint16(order[0].at/inodeAlign))
	le.PutUint64(super[16:], uint64(len(order)))
	le.PutUint32(super[36:], uint32(end/blockSize))
	return metadata, extents, nil
}

// flatten lists the inodes breadth first, so that the members of a directory lie together.
func flatten(t *tree) ([]*placed, map[*inode]*placed) {
	root := &placed{inode: t.root, links: 1}
	root.parent = root
	order := []*placed{root}
	byInode := map[*inode]*placed{t.root: root}
	for i := 0; i < len(order); i++ {
		dir := order[i]
		if dir.children == nil {
			continue
		}
		dir.links++ // "."
		dir.names = append(slices.Collect(maps.Keys(dir.children)), ".", "..")
		slices.Sort(dir.names)
		for _, name := range dir.names {
			child := dir.children[name]
			if child == nil {
				continue
			}
			if byInode[child] == nil {
				byInode[child] = &placed{inode: child, parent: dir}
				order = append(order, byInode[child])
			}
			byInode[child].links++
			if child.children != nil {
				dir.links++ // the child's ".."
			}
		}
	}
	return order, byInode
}

// content returns the data that is part of the metadata: a link's target or a directory's entries.
// Its length does not depend on where inodes are placed.
func (p *placed) content(byInode map[*inode]*placed) []byte {
	if p.Type == tar.TypeSymlink {
		return p.Link
	}
	var data []byte
	for names := p.names; len(names) > 0; {
		// Each block has its own entries, then their names.
		n := 0
		for used := 0; n < len(names) && used+direntSize+len(names[n]) <= blockSize; n++ {
			used += direntSize + len(names[n])
		}
		data = append(data, make([]byte, alignUp(int64(len(data)), blockSize)-int64(len(data)))...)
		nameAt := n * direntSize
		for _, name := range names[:n] {
			target := byInode[p.children[name]]
			switch name {
			case ".":
				target = p
			case "..":
				target = p.parent
			}
			data = le.AppendUint16(le.AppendUint64(data, uint64(target.at/inodeAlign)), uint16(nameAt))
			data = append(data, fileKinds[target.Type].dirent, 0)
			nameAt += len(name)
		}
		data = append(data, strings.Join(names[:n], "")...)
		names = names[n:]
	}
	return data
}

func (p *placed) write(metadata []byte, number uint32, content []byte) {
	format, data := uint16(formatExtended), uint32(p.dataBlk)
	if p.inline {
		format |= layoutInline
		copy(metadata[p.at+inodeSize+int64(len(p.xattrs)):], content)
	} else if len(content) > 0 {
		copy(metadata[p.dataBlk*blockSize:], content)
	}
	if p.Type == tar.TypeChar || p.Type == tar.TypeBlock {
		data = p.Minor&0xff | p.Major&0xfff<<8 | p.Minor&^0xff<<12
	}
	b := metadata[p.at:]
	le.PutUint16(b[0:], format)
	if len(p.xattrs) > 0 {
		le.PutUint16(b[2:], uint16((len(p.xattrs)-xattrHeaderSize)/4+1))
	}
	le.PutUint16(b[4:], fileKinds[p.Type].mode|p.Mode)
	le.PutUint64(b[8:], uint64(p.size))
	le.PutUint32(b[16:], data)
	le.PutUint32(b[20:], number)
	le.PutUint32(b[24:], p.UID)
	le.PutUint32(b[28:], p.GID)
	le.PutUint64(b[32:], uint64(p.MTime))
	le.PutUint32(b[40:], p.MNanos)
	le.PutUint32(b[44:], p.links)
	copy(b[inodeSize:], p.xattrs)
}

// encodeXattrs leaves out the names that Linux has no namespace for, such as macOS's,
// and those of overlayfs, which would steer the guest's overlay.
func encodeXattrs(e entry) ([]byte, error) {
	var out []byte
	for _, name := range slices.Sorted(maps.Keys(e.Xattrs)) {
		for _, known := range xattrPrefixes {
			suffix, ok := strings.CutPrefix(name, known.prefix)
			if !ok || strings.HasPrefix(name, "trusted.overlay.") {
				continue
			}
			value := e.Xattrs[name]
			if len(suffix) > math.MaxUint8 || len(value) > math.MaxUint16 || len(out)+len(value) > maxXattrBytes {
				return nil, localrpc.Invalid("the extended attributes of %.200q are too large", e.Path)
			}
			if out == nil {
				out = make([]byte, xattrHeaderSize)
			}
			out = le.AppendUint16(append(out, byte(len(suffix)), known.index), uint16(len(value)))
			out = append(append(out, suffix...), value...)
			out = append(out, make([]byte, -len(out)&3)...)
		}
	}
	return out, nil
}
