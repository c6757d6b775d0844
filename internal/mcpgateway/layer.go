// Package mcpgateway is the program mcp-gateway, which runs in a guest and offers several MCP servers as one.
package mcpgateway

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
)

// Name is what the SDKs call the program, and its template.
const Name = "mcp-gateway"

const (
	programPath = "/usr/local/bin/" + Name
	unitName    = Name + ".service"
	unit        = `[Unit]
Description=MCP gateway
After=docker.service
ConditionPathExists=` + configDir + "/" + planFile + `

[Service]
ExecStart=` + programPath + ` serve
Restart=always
RestartSec=1
# A server that uses up the memory is no reason to stop the others.
OOMPolicy=continue
TimeoutStopSec=10

[Install]
WantedBy=multi-user.target
`
)

// Layer returns a tar that installs the given program as the gateway, with its service.
func Layer(program string) (io.ReadCloser, error) {
	binary, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	add := func(header tar.Header, content []byte) error {
		header.Name, header.Size = "."+header.Name, int64(len(content))
		if err := w.WriteHeader(&header); err != nil {
			return err
		}
		_, err := w.Write(content)
		return err
	}
	const units = "/etc/systemd/system/"
	err = errors.Join(
		add(tar.Header{Name: programPath, Mode: 0o755}, binary),
		add(tar.Header{Name: units + unitName, Mode: 0o644}, []byte(unit)),
		add(tar.Header{Name: units + "multi-user.target.wants/" + unitName, Mode: 0o777, Typeflag: tar.TypeSymlink, Linkname: units + unitName}, nil),
		w.Close())
	return io.NopCloser(&archive), err
}
