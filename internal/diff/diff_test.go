package diff

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/guest"
	"agentenv/internal/guest/overlay"
)

// mounted is a real overlay, asked as a guest would be.
type mounted struct {
	tree overlay.Tree
	dir  string
}

func gather(walk func(func(overlay.File) error) error) (all []overlay.File, err error) {
	err = walk(func(f overlay.File) error { all = append(all, f); return nil })
	return all, err
}

func (m mounted) Changes(_ context.Context, under string) ([]overlay.File, error) {
	return gather(func(visit func(overlay.File) error) error { return m.tree.Changes(under, visit) })
}

func (m mounted) Describe(_ context.Context, wanted []overlay.Wanted) ([]overlay.File, error) {
	return gather(func(visit func(overlay.File) error) error { return m.tree.Describe(wanted, visit) })
}

func each(paths [][]byte, read func([]byte) ([]byte, error)) (all [][]byte, err error) {
	for _, name := range paths {
		one, failure := read(name)
		all, err = append(all, one), errors.Join(err, failure)
	}
	return all, err
}

func (m mounted) Hash(_ context.Context, paths [][]byte) ([][]byte, error) {
	return each(paths, m.tree.Hash)
}

func (m mounted) Read(_ context.Context, paths [][]byte) ([][]byte, error) {
	return each(paths, func(name []byte) ([]byte, error) { return m.tree.Read(name, guest.MaxRead) })
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// mount lays a new upper folder over image, with a guest's options.
func mount(t *testing.T, image string) (m mounted) {
	t.Helper()
	base := t.TempDir()
	if err := unix.Mount("tmpfs", base, "tmpfs", 0, ""); err != nil {
		t.Skipf("an overlay needs root: %v", err)
	}
	t.Cleanup(func() { _ = unix.Unmount(base, unix.MNT_DETACH) })
	m.dir, m.tree.Index = base+"/merged", base+"/work/index"
	must(t, os.Mkdir(base+"/upper", 0o700), os.Mkdir(base+"/work", 0o700), os.Mkdir(m.dir, 0o700))
	if err := unix.Mount("overlay", m.dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work,redirect_dir=on,index=on", image, base)); err != nil {
		t.Skipf("this kernel cannot mount such an overlay: %v", err)
	}
	var upperErr, mergedErr error
	m.tree.Upper, upperErr = os.OpenRoot(base + "/upper")
	m.tree.Merged, mergedErr = os.OpenRoot(m.dir)
	must(t, upperErr, mergedErr)
	t.Cleanup(func() { _, _ = m.tree.Upper.Close(), m.tree.Merged.Close() })
	return m
}

// stir makes random changes below dir. Many fail, as a rename onto a folder does.
func stir(random *rand.Rand, dir string, steps int) {
	root, _ := os.OpenRoot(dir)
	defer root.Close()
	pick := func() (name string) {
		for range 1 + random.IntN(3) {
			name = path.Join(name, []string{"a", "b", "new\nline"}[random.IntN(3)])
		}
		return name
	}
	for range steps {
		switch name := pick(); random.IntN(12) {
		case 0, 1, 2:
			_ = root.MkdirAll(name, 0o755)
		case 3, 4, 5:
			_ = root.WriteFile(name, fmt.Appendf(nil, "same\n%d\n", random.IntN(20)), 0o644)
		case 6:
			_ = root.RemoveAll(name)
		case 7, 8:
			_ = root.Rename(name, pick())
		case 9:
			_ = root.Chmod(name, []fs.FileMode{0o700, 0o755}[random.IntN(2)])
		case 10:
			if info, err := root.Lstat(name); err == nil && info.Mode().IsRegular() {
				_ = root.Link(name, pick())
			} else {
				_ = root.Symlink("nowhere"+fmt.Sprint(random.IntN(2)), name)
			}
		case 11:
			_ = root.Lchown(name, random.IntN(2), 0)
		}
	}
}

func summary(mode fs.FileMode, uid int, content string) string {
	return fmt.Sprintf("%v %d %q", mode, uid, content)
}

// readAll is the slow way, which knows nothing of overlays.
func readAll(t *testing.T, dir string) map[string]string {
	t.Helper()
	all := map[string]string{}
	must(t, filepath.Walk(dir, func(at string, info fs.FileInfo, err error) error {
		if err != nil || at == dir {
			return err
		}
		content, _ := os.Readlink(at)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(at)
			content = string(data)
		}
		all[at[len(dir):]] = summary(info.Mode(), int(info.Sys().(*syscall.Stat_t).Uid), content)
		return nil
	}))
	return all
}

func newImage(t *testing.T, random *rand.Rand) string {
	t.Helper()
	image := t.TempDir()
	stir(random, image, 80)
	must(t, os.MkdirAll(image+"/links", 0o755), os.WriteFile(image+"/links/other", []byte("linked\n"), 0o644), os.RemoveAll(image+"/b"), os.Link(image+"/links/other", image+"/b"))
	return image
}

func TestADiffHasExactlyWhatAWalkOfBothTreesFinds(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			image := newImage(t, random)
			from, to, under := mount(t, image), mount(t, image), []string{"/", "/", "/a", "/a/b"}[seed%4]
			stir(random, from.dir, random.IntN(15))
			stir(random, to.dir, 25)
			a, b, want, got := readAll(t, from.dir), readAll(t, to.dir), map[string]bool{}, map[string]bool{}
			for _, name := range slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b)) {
				if a[name] != b[name] && overlay.Within(name, under) {
					want[name] = true
				}
			}
			changes, err := Compare(t.Context(), from, to, under)
			must(t, err)
			for _, c := range changes {
				if got[string(c.Path())] = true; c.Kind == Renamed {
					got[string(c.Old.Path)] = true
				}
			}
			if !maps.Equal(got, want) {
				t.Errorf("under %s:\ngot  %q\nwant %q", under, slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
			}
		})
	}
}

// apply follows the OCI specification.
func apply(t *testing.T, tree map[string]string, layer io.Reader) {
	t.Helper()
	dropBelow := func(folder string) {
		maps.DeleteFunc(tree, func(name, _ string) bool { return strings.HasPrefix(name, folder+"/") })
	}
	for in := tar.NewReader(layer); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return
		}
		must(t, err)
		content, _ := io.ReadAll(in)
		name := path.Join("/", h.Name)
		switch deleted, isWhiteout := strings.CutPrefix(path.Base(name), ".wh."); {
		case deleted == ".wh..opq":
			dropBelow(path.Dir(name))
		case isWhiteout:
			delete(tree, path.Join(path.Dir(name), deleted))
			dropBelow(path.Join(path.Dir(name), deleted))
		case h.Typeflag == tar.TypeLink:
			tree[name] = tree["/"+h.Linkname]
		default:
			if tree[name] = summary(h.FileInfo().Mode(), h.Uid, string(content)+h.Linkname); h.Typeflag != tar.TypeDir {
				dropBelow(name)
			}
		}
	}
}

func TestALayerTurnsTheImageIntoTheTree(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 1))
			image := newImage(t, random)
			m := mount(t, image)
			stir(random, m.dir, 30)
			var written bytes.Buffer
			layer, err := m.tree.PlanLayer()
			must(t, err)
			must(t, layer.Write(&written))
			got := readAll(t, image)
			apply(t, got, &written)
			if want := readAll(t, m.dir); !maps.Equal(got, want) {
				t.Errorf("got  %q\nwant %q", got, want)
			}
		})
	}
}

func TestANameThatMeansADeletionIsNotExported(t *testing.T) {
	m := mount(t, t.TempDir())
	must(t, os.WriteFile(m.dir+"/.wh.etc", nil, 0o644))
	if _, err := m.tree.PlanLayer(); err == nil || !strings.Contains(err.Error(), "/.wh.etc") {
		t.Errorf("got %v", err)
	}
}

func TestGitAppliesAPatch(t *testing.T) {
	run := func(dir, script string, input string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
		cmd.Dir, cmd.Stdin = dir, strings.NewReader(input)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s\n%s", err, out, input)
		}
	}
	image := t.TempDir()
	run(image, `umask 22; mkdir -p p/gone; cd p; seq 50 >edited; seq 9 >gone/file; echo moved >old; echo x >script; printf 'a\r\n' >dos; echo x >becomes-link; : >empty`, "")
	from, to := mount(t, image), mount(t, image)
	run(to.dir+"/p", `umask 22; sed -i s/^25/x/ edited; rm -r gone empty; mv old 'new name'; chmod +x script; printf 'b\r\nno end' >>dos; ln -sf edited becomes-link
		echo odd >"$(printf 'line\nbreak "é')"; : >nothing; printf '\0' >binary`, "")
	changes, err := Compare(t.Context(), from, to, "/p")
	must(t, err)
	patches, err := Patches(t.Context(), from, to, changes, "/p")
	must(t, err)
	var text string
	for i, patch := range patches {
		if text += patch.Text; (patch.Missing != "") != (string(changes[i].Path()) == "/p/binary") {
			t.Errorf("%s: %q", changes[i].Path(), patch.Missing)
		}
	}
	run(from.dir+"/p", `umask 22; git apply --whitespace=nowarn; printf '\0' >binary`, text)
	if got, want := readAll(t, from.dir), readAll(t, to.dir); !maps.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}
