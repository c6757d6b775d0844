package guest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strings"
)

// CallVolumes takes a list of VolumeMount, and mounts those that are not mounted yet. It answers 400 if a path is to blame.
const CallVolumes = "/v1/volumes"

// VolumeMount is a volume at a path in the guest. The host serves it over NFS at a port of the guest's gateway.
type VolumeMount struct {
	ID   string `json:"id"`
	Path string `json:"path"`
	Port int    `json:"port"`
}

// MountVolumes makes sure that the volumes are mounted. If one cannot be because of its path, the error matches fs.ErrInvalid.
func (c *Client) MountVolumes(ctx context.Context, mounts []VolumeMount) error {
	err := c.call(ctx, CallVolumes, mounts)
	if r, ok := errors.AsType[refusal](err); ok && r.status == http.StatusBadRequest {
		return badPath(r.message)
	}
	return refuseOld(err, "volumes")
}

type badPath string

func (e badPath) Error() string { return string(e) }
func (badPath) Unwrap() error   { return fs.ErrInvalid }

const maxMountPath = 1024

var (
	// closedFolders belong to the kernel or the agent, with all that is in them.
	closedFolders = []string{"/proc", "/sys", "/dev", "/run/agentenv", "/lib/modules", "/usr/lib/modules"}
	// systemFolders may have mounts in them, but a sandbox cannot run with one of them hidden.
	systemFolders = []string{"/", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/run", "/usr", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64"}
)

// CheckMountPath refuses a path at which no volume can be mounted, with an error that matches fs.ErrInvalid.
func CheckMountPath(at string) error {
	refuse := func(why string) error { return badPath(fmt.Sprintf("the mount path %.200q %s", at, why)) }
	switch {
	case !path.IsAbs(at) || path.Clean(at) != at:
		return refuse("must be absolute, without . or .. and without a doubled or final slash")
	case len(at) > maxMountPath || slices.ContainsFunc(strings.Split(at, "/"), func(name string) bool { return len(name) > 255 }):
		return refuse(fmt.Sprintf("is longer than %d bytes, or has a name of more than 255", maxMountPath))
	case strings.ContainsFunc(at, func(r rune) bool { return r < ' ' }):
		return refuse("has a control character")
	case slices.Contains(systemFolders, at):
		return refuse("would hide files that the sandbox needs")
	}
	for _, folder := range closedFolders {
		if strings.HasPrefix(at+"/", folder+"/") {
			return refuse("is in " + folder + ", which belongs to the system")
		}
	}
	return nil
}
