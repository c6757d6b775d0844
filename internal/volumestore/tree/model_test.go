package tree

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
)

// node is the model of an inode.
type node struct {
	number uint64
	mode   uint32
	// members is nil unless it is a folder.
	members         map[string]*node
	content, synced []byte
	// overwritten says that unsynced writes have hit the synced part, which a crash may or may not undo.
	overwritten bool
}

func (n *node) sync() { n.synced, n.overwritten = slices.Clone(n.content), false }

func (n *node) walk(visit func(*node)) {
	visit(n)
	for _, name := range slices.Sorted(maps.Keys(n.members)) {
		n.members[name].walk(visit)
	}
}

type model struct {
	*fixture
	random *rand.Rand
	root   *node
}

const modelLimit = 40 * Block

func (m *model) used() (used int64) {
	seen := map[*node]bool{}
	m.root.walk(func(n *node) {
		if !seen[n] {
			used += blocks(int64(len(n.content))) + int64(len(n.members))*Block
		}
		seen[n] = true
	})
	return used
}

func (m *model) pick(folder bool) (picked *node) {
	count := 0
	m.root.walk(func(n *node) {
		if (n.members != nil) == folder {
			if count++; m.random.IntN(count) == 0 {
				picked = n
			}
		}
	})
	return picked
}

func (m *model) name() string { return string(rune('a' + m.random.IntN(4))) }

func (m *model) bytes() []byte {
	return bytes.Repeat([]byte{byte(1 + m.random.IntN(255))}, 1+m.random.IntN(3*Block))
}

// rule is an error that a call must give if its condition holds and no earlier one does.
type rule struct {
	holds bool
	errno syscall.Errno
}

func (m *model) full(growth int64) rule { return rule{growth > modelLimit-m.used(), syscall.ENOSPC} }

// agrees reports whether the call was to succeed, and fails the test if it did something else.
func (m *model) agrees(what string, err error, rules ...rule) bool {
	m.Helper()
	var want error
	if first := slices.IndexFunc(rules, func(r rule) bool { return r.holds }); first >= 0 {
		want = rules[first].errno
	}
	if !errors.Is(err, want) {
		m.Fatalf("%s: got %v, want %v", what, err, want)
	}
	return want == nil
}

func resized(content []byte, size int) []byte {
	return append(slices.Clone(content), make([]byte, max(0, size-len(content)))...)[:size]
}

func (m *model) changeNames() {
	dir, name := m.pick(true), m.name()
	old := dir.members[name]
	switch file := m.pick(false); m.random.IntN(6) {
	case 0, 1:
		made := &node{mode: syscall.S_IFREG | 0o600}
		if m.random.IntN(3) == 0 {
			made = &node{mode: syscall.S_IFDIR | 0o600, members: map[string]*node{}}
		}
		r, err := m.v.Make(Caller{}, dir.number, name, Spec{Type: made.mode & syscall.S_IFMT})
		if m.agrees("make", err, rule{old != nil, syscall.EEXIST}, m.full(Block)) {
			made.number, dir.members[name] = r.Inode.Number, made
		}
	case 2:
		if file != nil {
			_, err := m.v.Link(Caller{}, file.number, dir.number, name)
			if m.agrees("link", err, rule{old != nil, syscall.EEXIST}, m.full(Block)) {
				dir.members[name] = file
				file.sync()
			}
		}
	case 3:
		folder := m.random.IntN(3) == 0
		_, err := m.v.Remove(Caller{}, dir.number, name, folder)
		if m.agrees("remove", err, append([]rule{{old == nil, syscall.ENOENT}}, removalRules(old, folder)...)...) {
			delete(dir.members, name)
			old.sync()
		}
	default:
		m.rename(dir, name)
	}
}

func removalRules(n *node, folder bool) []rule {
	if n == nil {
		return nil
	}
	return []rule{{folder && n.members == nil, syscall.ENOTDIR}, {!folder && n.members != nil, syscall.EISDIR}, {len(n.members) > 0, syscall.ENOTEMPTY}}
}

func (m *model) rename(dir *node, name string) {
	toDir, to := m.pick(true), m.name()
	moved, replaced := dir.members[name], toDir.members[to]
	_, err := m.v.Rename(Caller{}, dir.number, name, toDir.number, to)
	if moved == nil || moved == replaced {
		m.agrees("rename", err, rule{moved == nil, syscall.ENOENT})
		return
	}
	inside := false
	moved.walk(func(n *node) { inside = inside || n == toDir })
	if m.agrees("rename", err, append([]rule{{inside, syscall.EINVAL}}, removalRules(replaced, moved.members != nil)...)...) {
		delete(dir.members, name)
		toDir.members[to] = moved
		if moved.sync(); replaced != nil {
			replaced.sync()
		}
	}
}

func (m *model) changeContent(file *node) {
	growth := func(size int) int64 { return blocks(int64(size)) - blocks(int64(len(file.content))) }
	switch at, data := m.random.IntN(4*Block), m.bytes(); m.random.IntN(5) {
	case 0:
		_, err := m.v.Set(Caller{}, file.number, Settings{Size: new(int64(at))})
		if m.agrees("truncate", err, m.full(growth(at))) {
			file.content = resized(file.content, at)
			file.sync()
		}
	case 1:
		m.agrees("sync", m.v.Sync(file.number))
		file.sync()
	default:
		size := max(len(file.content), at+len(data))
		_, err := m.v.Write(Caller{}, file.number, data, int64(at))
		if m.agrees("write", err, m.full(growth(size))) {
			file.content = resized(file.content, size)
			file.overwritten = file.overwritten || at < len(file.synced)
			copy(file.content[at:], data)
		}
	}
}

func (m *model) changeByPath() {
	name, data := m.name(), m.bytes()
	old := m.root.members[name]
	if m.random.IntN(3) == 0 {
		if m.agrees("remove all", m.v.Paths().RemoveAll(name), rule{old == nil, syscall.ENOENT}) {
			delete(m.root.members, name)
			old.walk((*node).sync)
		}
		return
	}
	growth := blocks(int64(len(data)))
	if old == nil {
		old, growth = &node{mode: syscall.S_IFREG | 0o600}, growth+Block
	}
	i, err := m.v.Paths().Put(Upload{Path: name, Parents: &Settings{}}, bytes.NewReader(data))
	if m.agrees("put", err, rule{old.members != nil, syscall.EEXIST}, m.full(growth)) {
		if old.number == 0 {
			old.number, m.root.members[name] = i.Number, old
		}
		old.content = data
		old.sync()
	}
}

func (m *model) read(n *node) []byte {
	content := make([]byte, 8*Block)
	count, err := m.v.ReadAt(n.number, content, 0)
	if !errors.Is(err, io.EOF) {
		m.Fatal(err)
	}
	return content[:count]
}

func (m *model) crashAndForget() {
	m.crash()
	m.root.walk(func(n *node) {
		if n.content = n.synced; n.overwritten {
			n.content = resized(m.read(n), len(n.synced))
		}
		n.sync()
	})
	m.check()
}

func (m *model) compare() {
	m.root.walk(func(n *node) {
		if i, err := m.v.Stat(n.number); err != nil || i.Mode != n.mode {
			m.Fatalf("inode %d: %+v, %v", n.number, i, err)
		}
		if n.members == nil {
			if got := m.read(n); !bytes.Equal(got, n.content) {
				m.Fatalf("inode %d has other content, of %d bytes for %d", n.number, len(got), len(n.content))
			}
			return
		}
		_, entries, err := m.v.List(n.number, 2, 100)
		wrong := func(e Entry) bool { return n.members[e.Name] == nil || n.members[e.Name].number != e.Number }
		if err != nil || len(entries) != len(n.members) || slices.ContainsFunc(entries, wrong) {
			m.Fatalf("folder %d lists %v, not %v: %v", n.number, entries, n.members, err)
		}
	})
	if got := m.v.Usage().Used; got != m.used() {
		m.Fatalf("the volume uses %d bytes, not %d", got, m.used())
	}
}

func TestAVolumeAgainstAModel(t *testing.T) {
	seeds := uint64(8)
	if testing.Short() {
		seeds = 1
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			m := &model{newFixture(t, modelLimit), rand.New(rand.NewPCG(seed, 0)), &node{number: Root, mode: syscall.S_IFDIR | 0o777, members: map[string]*node{}}}
			for range 1200 {
				switch n, file := m.random.IntN(100), m.pick(false); {
				case n < 3:
					m.crashAndForget()
				case n < 4:
					m.reopen()
					m.root.walk((*node).sync)
				case n < 10:
					m.changeByPath()
				case n < 50 && file != nil:
					m.changeContent(file)
				default:
					m.changeNames()
				}
				m.compare()
			}
			m.crashAndForget()
			if onHost := m.bytesOnHost(); onHost > m.used() {
				t.Errorf("the host has %d bytes of files, and the volume counts %d", onHost, m.used())
			}
		})
	}
}
