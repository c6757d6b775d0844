// Package daemon builds and runs the services: the API service, the store, and those for images, volumes and egress.
package daemon

// Version is the release. The build sets it.
var Version = "development"

// The roles of the services, which name their commands, sockets and units.
const (
	AdminRole   = "admin"
	StoreRole   = "store"
	ImagesRole  = "images"
	VolumesRole = "volumes"
	EgressRole  = "egress"
	// brokerRole is the API service as the egress service calls it.
	brokerRole = "broker"
)

// The hidden commands through which the API service runs this program for a part of its work.
const (
	UnmountCommand = "unmount"
	JailCommand    = "jail"
	QEMUCommand    = "launch-qemu"
)
