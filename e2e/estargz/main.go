// Command estargz converts the tar that it is given to an eStargz layer, for the tests.
// It writes the blob to its second argument, and prints the digests of its content and its table of contents.
package main

import (
	"fmt"
	"io"
	"log"
	"os"

	"github.com/containerd/stargz-snapshotter/estargz"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: estargz TAR BLOB")
	}
	tar := must(os.Open(os.Args[1]))
	blob := must(estargz.Build(io.NewSectionReader(tar, 0, must(tar.Stat()).Size()), estargz.WithCompressionLevel(6)))
	must(io.Copy(must(os.Create(os.Args[2])), blob))
	must(0, blob.Close())
	fmt.Println(blob.DiffID(), blob.TOCDigest())
}
