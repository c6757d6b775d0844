package envd

import "slices"

// The streams of a command.
const (
	Stdout = "stdout"
	Stderr = "stderr"
	PTY    = "pty"
)

// Chunk is a piece of a command's output. Offset counts the bytes of all its streams before it.
type Chunk struct {
	Stream string `json:"stream"`
	Offset int64  `json:"offset"`
	Data   []byte `json:"data"`
}

// End is the offset after it.
func (c Chunk) End() int64 { return c.Offset + int64(len(c.Data)) }

func (c Chunk) from(offset int64) Chunk {
	skip := min(max(offset-c.Offset, 0), int64(len(c.Data)))
	return Chunk{c.Stream, c.Offset + skip, c.Data[skip:]}
}

// Output returns it as an event has it.
func (c Chunk) Output() Output {
	switch c.Stream {
	case Stderr:
		return Output{Stderr: c.Data}
	case PTY:
		return Output{PTY: c.Data}
	}
	return Output{Stdout: c.Data}
}

// At returns the output as a chunk.
func (o Output) At(offset int64) Chunk {
	switch {
	case o.Stderr != nil:
		return Chunk{Stderr, offset, o.Stderr}
	case o.PTY != nil:
		return Chunk{PTY, offset, o.PTY}
	}
	return Chunk{Stdout, offset, o.Stdout}
}

const (
	// Chunks of one stream are joined up to joinedSize, so that output in single bytes takes no more room than any other.
	joinedSize = 4 << 10
	// maxChunks bounds each of the head and the tail, for output that changes its stream all the time.
	maxChunks = 1024
)

// Excerpt keeps the first Head and the last Tail bytes of an output.
type Excerpt struct {
	Head, Tail int
	// Total is the offset after all that has been added.
	Total int64

	head, tail         []Chunk
	headSize, tailSize int
}

func join(chunks []Chunk, c Chunk) []Chunk {
	if n := len(chunks) - 1; n >= 0 && chunks[n].Stream == c.Stream && chunks[n].End() == c.Offset && len(chunks[n].Data)+len(c.Data) <= joinedSize {
		chunks[n].Data = append(chunks[n].Data, c.Data...)
		return chunks
	}
	c.Data = slices.Clip(c.Data) // or a later append would write into the caller's buffer
	return append(chunks, c)
}

// Add keeps the chunk's data without copying it. What lies before Total is ignored.
func (e *Excerpt) Add(c Chunk) {
	if c = c.from(e.Total); len(c.Data) == 0 {
		return
	}
	e.Total = c.End()
	if room := int64(e.Head) - c.Offset; room > 0 && len(e.head) < maxChunks {
		first := c
		first.Data = c.Data[:min(room, int64(len(c.Data)))]
		e.head, e.headSize, c = join(e.head, first), e.headSize+len(first.Data), c.from(first.End())
	}
	if len(c.Data) > 0 {
		e.tail, e.tailSize = join(e.tail, c), e.tailSize+len(c.Data)
	}
	for len(e.tail) > maxChunks || len(e.tail) > 0 && e.tailSize-len(e.tail[0].Data) >= e.Tail {
		e.tailSize -= len(e.tail[0].Data)
		e.tail[0] = Chunk{}
		e.tail = e.tail[1:]
	}
	if over := e.tailSize - e.Tail; over > 0 {
		e.tail[0], e.tailSize = e.tail[0].from(e.tail[0].Offset+int64(over)), e.Tail
	}
}

// From returns what is kept from an offset on.
func (e *Excerpt) From(offset int64) (chunks []Chunk) {
	for _, c := range slices.Concat(e.head, e.tail) {
		if c.End() > offset {
			chunks = append(chunks, c.from(offset))
		}
	}
	return chunks
}

// Size is the number of bytes that are kept.
func (e *Excerpt) Size() int { return e.headSize + e.tailSize }

// Drop forgets the data, but not its length.
func (e *Excerpt) Drop() { *e = Excerpt{Head: e.Head, Tail: e.Tail, Total: e.Total} }
