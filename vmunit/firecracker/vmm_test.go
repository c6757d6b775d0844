package firecracker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"agentenv/internal/localrpc"
	"agentenv/vmunit"
)

// record returns a vmm whose requests go to a stand-in, which notes them with their keys sorted.
// The bodies expected below are those that Firecracker 1.16.1 accepts in the conformance suite.
func record(t *testing.T, fault string) (vmunit.VMM, *[]string) {
	socket := filepath.Join(t.TempDir(), "s")
	l, err := localrpc.Listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	requests := new([]string)
	go func() {
		_ = localrpc.Serve(t.Context(), l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var body map[string]any
			_ = json.NewDecoder(r.Body).Decode(&body)
			sorted, _ := json.Marshal(body)
			*requests = append(*requests, fmt.Sprintf("%s %s %s", r.Method, r.URL.Path, sorted))
			if fault == "" {
				w.WriteHeader(http.StatusNoContent)
				return
			}
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusBadRequest)
			_, _ = io.WriteString(w, `{"fault_message": "`+fault+`"}`)
		}))
	}()
	return NewDriver("", "").VMM(vmunit.Endpoint{Socket: socket}), requests
}

func TestRequestBodies(t *testing.T) {
	m, got := record(t, "")
	ctx, size := t.Context(), vmunit.Size{VCPUs: 2, MemoryMiB: 512}
	if err := errors.Join(
		m.Boot(ctx, size, vmunit.Kernel{Image: "k/vmlinux", Initramfs: "k/initramfs", Params: []string{"a=b", "c"}}),
		m.Pause(ctx), m.Save(ctx, false), m.Save(ctx, true), m.Resume(ctx), m.Load(ctx, size),
	); err != nil {
		t.Fatal(err)
	}
	want := []string{
		`PUT /machine-config {"mem_size_mib":512,"track_dirty_pages":true,"vcpu_count":2}`,
		`PUT /boot-source {"boot_args":"` + kernelParams + ` a=b c","initrd_path":"/kernels/k/initramfs","kernel_image_path":"/kernels/k/vmlinux"}`,
		`PUT /drives/image {"drive_id":"image","is_read_only":true,"is_root_device":false,"path_on_host":"/images/root"}`,
		`PUT /drives/disk {"drive_id":"disk","is_read_only":false,"is_root_device":false,"path_on_host":"/vm/disk"}`,
		`PUT /drives/modules {"drive_id":"modules","is_read_only":true,"is_root_device":false,"path_on_host":"/images/modules"}`,
		`PUT /network-interfaces/eth0 {"guest_mac":"02:ae:00:00:00:02","host_dev_name":"tap0","iface_id":"eth0"}`,
		`PUT /actions {"action_type":"InstanceStart"}`,
		`PATCH /vm {"state":"Paused"}`,
		`PUT /snapshot/create {"mem_file_path":"/vm/memory.out","snapshot_path":"/vm/state.out","snapshot_type":"Diff"}`,
		`PUT /snapshot/create {"mem_file_path":"/vm/memory.out","snapshot_path":"/vm/state.out","snapshot_type":"Full"}`,
		`PATCH /vm {"state":"Resumed"}`,
		`PUT /snapshot/load {"mem_backend":{"backend_path":"/vm/memory","backend_type":"File"},"resume_vm":true,"snapshot_path":"/vm/state","track_dirty_pages":true}`,
	}
	if !slices.Equal(*got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(*got, "\n"), strings.Join(want, "\n"))
	}
}

func TestFaultsAreReportedInFirecrackersWords(t *testing.T) {
	m, _ := record(t, "no such luck")
	for want, err := range map[string]error{
		"pause the VM: no such luck": m.Pause(t.Context()), "save the VM: no such luck": m.Save(t.Context(), false),
	} {
		if err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestProbeRefusesWhatItCannotDrive(t *testing.T) {
	for output, want := range map[string]string{"Firecracker v1.15.2": "needs 1.16 or later", "hello": "is not Firecracker"} {
		binary := filepath.Join(t.TempDir(), "firecracker")
		if err := os.WriteFile(binary, []byte("#!/bin/sh\necho "+output), 0o755); err != nil {
			t.Fatal(err)
		}
		if _, _, err := NewDriver(binary, "").Probe(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Probe of %q = %v", output, err)
		}
	}
}

func TestTheShelfKeepsEachVersion(t *testing.T) {
	versions, own := VersionDir(t.TempDir()), filepath.Join(t.TempDir(), "firecracker")
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		t.Fatal(err)
	}
	for _, version := range []string{"1.100.0", "1.17.2"} {
		if err := os.WriteFile(own, append(self[:len(self):len(self)], versionMark+version...), 0o755); err != nil {
			t.Fatal(err)
		}
		if _, err := versions.Keep(t.Context(), own); err != nil {
			t.Fatal(err)
		}
	}
	d := NewDriver(versions.Binary("1.101.0"), versions)
	if identity, _, err := d.Probe(t.Context()); identity.Version != "1.100.0" {
		t.Errorf("without the wanted release it runs %+v, %v", identity, err)
	}
	for version, want := range map[string]bool{"1.17.2": true, "1.17.3": false, "1.17.2/../v1.17.2": false} {
		if _, found := d.FindVersion(t.Context(), version); found != want {
			t.Errorf("FindVersion(%s) = %v", version, found)
		}
	}
}

const versionMark = "\nversion:"

// TestMain lets a copy of this program, with a version appended, stand in for Firecracker.
func TestMain(m *testing.M) {
	if os.Args[len(os.Args)-1] != "--version" {
		os.Exit(m.Run())
	}
	self, _ := os.ReadFile("/proc/self/exe")
	_, version, _ := strings.Cut(string(self[len(self)-20:]), versionMark)
	fmt.Println("Firecracker v" + version)
}
