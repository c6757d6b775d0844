package setup

import (
	"context"
	"path/filepath"
	"slices"
)

// gatewaySystem is the system of the template docker, and what installs the MCP servers that are not images.
var gatewaySystem = system{
	suite:    dockerSystem.suite,
	packages: slices.Concat(dockerSystem.packages, []string{"nodejs", "npm", "pipx"}),
	commands: dockerSystem.commands,
}

// FetchGateway builds the root filesystem of the template mcp-gateway into dir, unless it is there.
func (d Debian) FetchGateway(ctx context.Context, dir string) error {
	return d.fetchSystem(ctx, filepath.Join(dir, GatewayFile), gatewaySystem)
}
