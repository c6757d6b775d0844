// Command agentenv is the server, its helper services and the CLI.
package main

import (
	"os"

	"agentenv/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args)) }
