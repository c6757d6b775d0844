// Crowd fills the records of a stopped server with copies of one of its paused sandboxes: a tree of forks, and more beside it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"agentenv/internal/ids"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
)

func fill(path, model string, inTree, total int) error {
	db, err := records.Open(path)
	if err != nil {
		return err
	}
	table := sandbox.Table(db)
	all, err := table.All()
	s, made := all[model], []string{model}
	for n := 1; n < total && err == nil; n++ {
		s.ID, s.ParentID, s.StartedAt = ids.New(), "", s.StartedAt.Add(time.Microsecond)
		s.Metadata = map[string]string{"run": fmt.Sprint(n / inTree), "reward": fmt.Sprint(float64(n%11) / 10)}
		if made = append(made, s.ID); n < inTree {
			s.ParentID = made[(n-1)/4]
		}
		err = table.Put(s.ID, s)
	}
	return errors.Join(err, db.Close())
}

func main() {
	inTree, total := flag.Int("tree", 1000, "sandboxes in the tree"), flag.Int("total", 10000, "sandboxes in all")
	flag.Parse()
	if err := fill(flag.Arg(0), flag.Arg(1), *inTree, *total); err != nil {
		log.Fatal(err)
	}
}
