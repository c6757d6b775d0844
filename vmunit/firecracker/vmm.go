package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"agentenv/internal/localrpc"
	"agentenv/vmunit"
	"agentenv/vmunit/network"
)

// kernelParams are Firecracker's own defaults, less those that turn off modules and the serial port.
const kernelParams = "reboot=k i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce"

// vmm controls one Firecracker. It uses the SDK's generated operations on a transport of our own,
// since the SDK's Machine and Client types would own the process and cap each call at 500 ms.
type vmm struct {
	conns     *http.Transport
	transport *openapi.Runtime
	api       *operations.Client
	template  CPUTemplate
}

// VMM implements vmunit.Driver.
func (d *Driver) VMM(e vmunit.Endpoint) vmunit.VMM {
	v := &vmm{conns: localrpc.Transport(e.Socket), transport: openapi.New("localhost", "/", []string{"http"}), template: d.Template}
	v.transport.Transport = v.conns
	v.api = operations.New(v.transport, strfmt.Default)
	return v
}

func (v *vmm) Close() { v.conns.CloseIdleConnections() }

// wrapError prefixes err, unless it is nil, with the step that failed. It uses Firecracker's own message if there is one.
func wrapError(step string, err error) error {
	var refused interface{ GetPayload() *models.Error }
	if errors.As(err, &refused) && refused.GetPayload() != nil {
		err = errors.New(refused.GetPayload().FaultMessage)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}

func (v *vmm) Boot(ctx context.Context, size vmunit.Size, kernel vmunit.Kernel) error {
	_, err := v.api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
		VcpuCount: new(int64(size.VCPUs)), MemSizeMib: new(int64(size.MemoryMiB)), TrackDirtyPages: true,
	}))
	if err != nil {
		return wrapError("set the VM's size", err)
	}
	if !v.template.none() {
		if err := v.put(ctx, "/cpu-config", v.template); err != nil {
			return wrapError("apply firecracker.cpu_template", err)
		}
	}
	image, initramfs := kernel.Paths()
	_, err = v.api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
		KernelImagePath: &image, InitrdPath: initramfs, BootArgs: kernelParams + " " + strings.Join(kernel.Params, " "),
	}))
	if err != nil {
		return wrapError("set the kernel", err)
	}
	for _, drive := range vmunit.Drives {
		_, err = v.api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(drive.ID).WithBody(&models.Drive{
			DriveID: &drive.ID, PathOnHost: &drive.Path, IsReadOnly: &drive.ReadOnly, IsRootDevice: new(false),
		}))
		if err != nil {
			return wrapError("attach the drive "+drive.ID, err)
		}
	}
	const nic = "eth0"
	_, err = v.api.PutGuestNetworkInterfaceByID(operations.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID(nic).WithBody(
		&models.NetworkInterface{IfaceID: new(nic), HostDevName: new(network.TapName), GuestMac: network.GuestMAC}))
	if err != nil {
		return wrapError("attach the tap", err)
	}
	_, err = v.api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).WithInfo(
		&models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}))
	return wrapError("boot the VM", err)
}

func (v *vmm) setState(ctx context.Context, step, state string) error {
	_, err := v.api.PatchVM(operations.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return wrapError(step, err)
}

func (v *vmm) Pause(ctx context.Context) error {
	return v.setState(ctx, "pause the VM", models.VMStatePaused)
}

func (v *vmm) Resume(ctx context.Context) error {
	return v.setState(ctx, "resume the VM", models.VMStateResumed)
}

// The SDK's models date from Firecracker 1.0, so a load has a body of our own.
type (
	memoryBackend struct {
		Type string `json:"backend_type"`
		Path string `json:"backend_path"`
	}
	loadParams struct {
		SnapshotPath    string        `json:"snapshot_path"`
		Memory          memoryBackend `json:"mem_backend"`
		TrackDirtyPages bool          `json:"track_dirty_pages"` // a snapshot does not record it
		Resume          bool          `json:"resume_vm"`
	}
)

func (v *vmm) Load(ctx context.Context, _ vmunit.Size) error {
	return wrapError("load the snapshot", v.put(ctx, "/snapshot/load", loadParams{
		SnapshotPath: vmunit.StatePath, Memory: memoryBackend{"File", vmunit.MemoryPath}, TrackDirtyPages: true, Resume: true,
	}))
}

func (v *vmm) Save(ctx context.Context, full bool) error {
	kind := models.SnapshotCreateParamsSnapshotTypeDiff
	if full {
		kind = models.SnapshotCreateParamsSnapshotTypeFull
	}
	// Firecracker syncs these files and the drives. That costs nothing, since the store syncs later, with the VM running.
	_, err := v.api.CreateSnapshot(operations.NewCreateSnapshotParamsWithContext(ctx).WithBody(&models.SnapshotCreateParams{
		SnapshotPath: new(vmunit.StateOutPath), MemFilePath: new(vmunit.MemoryOutPath), SnapshotType: kind,
	}))
	return wrapError("save the VM", err)
}

// put submits a call that the SDK has no operation for.
func (v *vmm) put(ctx context.Context, path string, body any) error {
	_, err := v.transport.Submit(&runtime.ClientOperation{
		Method: http.MethodPut, PathPattern: path, Context: ctx, Schemes: []string{"http"},
		ProducesMediaTypes: []string{runtime.JSONMime}, ConsumesMediaTypes: []string{runtime.JSONMime},
		Params: runtime.ClientRequestWriterFunc(func(r runtime.ClientRequest, _ strfmt.Registry) error {
			return errors.Join(r.SetTimeout(0), r.SetBodyParam(body))
		}),
		Reader: runtime.ClientResponseReaderFunc(func(r runtime.ClientResponse, c runtime.Consumer) (any, error) {
			if r.Code() == http.StatusNoContent {
				return nil, nil
			}
			fault := models.Error{FaultMessage: r.Message()}
			if err := c.Consume(r.Body(), &fault); err != nil && !errors.Is(err, io.EOF) {
				return nil, err
			}
			return nil, errors.New(fault.FaultMessage)
		}),
	})
	return err
}
