package fakevm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path"
	"strings"
	"time"

	"connectrpc.com/connect"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"agentenv/imagecache/registry"
	"agentenv/internal/guest"
	"agentenv/internal/guest/envd"
	"agentenv/internal/imagemirror"
	"agentenv/internal/pace"
)

const contentStore = "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256/"

func (vm *vm) transferFile(w http.ResponseWriter, r *http.Request) {
	name := r.URL.Query().Get("path")
	body, _ := io.ReadAll(r.Body)
	content, found := "", true
	vm.host.locked(func() {
		if r.Method == http.MethodPost {
			vm.write(name, string(body))
		} else {
			content, found = vm.read(name)
		}
	})
	if !found { // like any other request that has reached the fake agent
		w.WriteHeader(http.StatusNoContent)
	}
	_, _ = io.WriteString(w, content)
}

// accept gives the host's connection to the next dialHost.
func (vm *vm) accept(w http.ResponseWriter, r *http.Request) {
	select {
	case dialer := <-vm.dialing:
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			panic(err)
		}
		_, _ = io.WriteString(conn, guest.TunnelOpen)
		dialer <- conn
	case <-r.Context().Done():
	}
}

func (vm *vm) dialHost(ctx context.Context, _, _ string) (net.Conn, error) {
	answer := make(chan net.Conn, 1)
	select {
	case vm.dialing <- answer:
		return <-answer, nil
	case <-time.After(time.Minute):
		return nil, errors.New("nothing serves the mirror")
	case <-vm.life.Done():
		return nil, net.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// pull returns the content of an image's first layer.
func (vm *vm) pull(ctx context.Context, reference string) (string, error) {
	mirrored, err := imagemirror.Reference(reference)
	if err != nil {
		return "", err
	}
	_, mirrored, _ = strings.Cut(mirrored, "/")
	repository, tag, _ := strings.Cut(mirrored, ":")
	client := &http.Client{Transport: &http.Transport{DialContext: vm.dialHost, DisableKeepAlives: true}}
	var body []byte
	next := "/manifests/" + tag
	for range 3 { // the index, the manifest and the layer
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://mirror/v2/"+repository+next, nil)
		resp, err := client.Do(req)
		if err != nil {
			return "", err
		}
		body, err = io.ReadAll(resp.Body)
		if err = errors.Join(err, resp.Body.Close()); err != nil || resp.StatusCode != http.StatusOK {
			return "", fmt.Errorf("%s: not found", reference)
		}
		var document struct{ Manifests, Layers []v1.Descriptor }
		_ = json.Unmarshal(body, &document)
		for _, below := range append(document.Manifests, document.Layers...) {
			next = "/blobs/" + below.Digest.String()
		}
	}
	return string(body), nil
}

// buildKit stands in for a builder's script. Each line of a Dockerfile is FROM IMAGE, SLEEP SECONDS, FAIL, or else a step that is cached in memory.
func (vm *vm) buildKit(ctx context.Context, args []string, stream *connect.ServerStream[envd.EventResponse]) error {
	var out strings.Builder
	status := 0
	if args[1] == "build" {
		if err := vm.build(ctx, args[0], &out); err != nil {
			fmt.Fprintln(&out, "ERROR: failed to solve:", err)
			status = 1
		}
	}
	return errors.Join(
		stream.Send(&envd.EventResponse{Event: envd.Event{Start: &envd.Selector{PID: 2}}}),
		stream.Send(&envd.EventResponse{Event: envd.Event{Data: &envd.Output{Stderr: []byte(out.String())}}}),
		stream.Send(&envd.EventResponse{Event: envd.Event{End: &envd.End{ExitCode: status, Exited: true}}}))
}

func (vm *vm) build(ctx context.Context, dir string, out io.Writer) error {
	var dockerfile string
	vm.host.locked(func() { dockerfile, _ = vm.read(dir + "/" + path.Base(dir) + ".file/Dockerfile") })
	store := func(content string) (digest v1.Hash, had bool) {
		digest, _ = v1.NewHash(registry.DigestOf([]byte(content)))
		vm.host.locked(func() {
			_, had = vm.read(contentStore + digest.Hex)
			vm.write(contentStore+digest.Hex, content)
		})
		return digest, had
	}
	storeJSON := func(value any) v1.Hash {
		text, _ := json.Marshal(value)
		digest, _ := store(string(text))
		return digest
	}
	var manifest v1.Manifest
	var config v1.ConfigFile
	var layer string
	for line := range strings.SplitSeq(dockerfile, "\n") {
		var err error
		switch words := strings.Fields(line); words[0] {
		case "FROM":
			if layer, err = vm.pull(ctx, words[1]); err != nil {
				return err
			}
		case "SLEEP":
			pace.Sleep(ctx, time.Duration(number(words))*time.Second)
		case "FAIL":
			fmt.Fprintf(out, "------\n > [2/2] %s:\nits last words\n------\n", line)
			return errors.New("exit code: 1")
		default:
			layer += line
		}
		digest, cached := store(layer)
		fmt.Fprintln(out, map[bool]string{true: "CACHED", false: "RAN"}[cached], line)
		manifest.Layers = append(manifest.Layers, v1.Descriptor{Digest: digest, Size: int64(len(layer))})
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest)
	}
	manifest.Config.Digest = storeJSON(config)
	result := fmt.Sprintf(`{"containerimage.digest":%q}`, storeJSON(manifest))
	vm.host.locked(func() { vm.write(dir+"/result.json", result) })
	return nil
}
