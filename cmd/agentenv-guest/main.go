// Command agentenv-guest is init and the agent of every sandbox. It runs only inside a VM.
package main

import (
	"log"
	"os"

	"agentenv/internal/guest/agent"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("agentenv-guest: ")
	switch {
	case os.Getpid() == 1 && len(os.Args) == 3 && os.Args[1] == agent.ExecInitArg:
		log.Fatal(agent.ExecInit(os.Args[2]))
	case os.Getpid() == 1:
		// When init ends the kernel panics, which ends the VMM, whose last output the host reports.
		log.Fatal(agent.Run())
	case len(os.Args) == 4 && os.Args[1] == "-q" && os.Args[2] == "--": // how the kernel calls modprobe
		if err := agent.Modprobe(os.Args[3]); err != nil {
			log.Fatal(err)
		}
	default:
		log.Fatal("this program is a sandbox's init; on the host, run agentenv")
	}
}
