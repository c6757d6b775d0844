// Package daemon builds and runs the three services: the API service, the store and the image service.
package daemon

// Version is the release. The build sets it.
var Version = "development"

// The roles of the services, which name their commands, sockets and units.
const (
	AdminRole  = "admin"
	StoreRole  = "store"
	ImagesRole = "images"
)

// The hidden commands through which the API service runs this program for a part of its work.
const (
	UnmountCommand = "unmount"
	JailCommand    = "jail"
	QEMUCommand    = "launch-qemu"
)
