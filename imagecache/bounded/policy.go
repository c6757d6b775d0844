package bounded

import "container/list"

// Class says how much a file is worth keeping. Within a class the least recently used goes first.
type Class int

// The classes.
const (
	// Passing is what a sequential read brought in, or what nobody has asked for yet. It displaces at most an eighth of the rest.
	Passing Class = iota
	// Once has been read, but no part of it twice.
	Once
	// Hot has been read again.
	Hot
	// Index costs the most to make again: the download of a whole layer.
	Index

	classes
)

// PassingShare is the part of the limit, as a divisor, that Passing files can always have.
const PassingShare = 8

// queue has the files of a class that are not held, the most recently used first.
type queue struct {
	list.List
	bytes int64
}

func (q *queue) oldest() *file {
	if q.Len() == 0 {
		return nil
	}
	return q.Back().Value.(*file)
}

func (f *Folder) dequeue(it *file) {
	if it.place != nil {
		f.queues[it.class].Remove(it.place)
		f.queues[it.class].bytes -= it.size
		it.place = nil
	}
}

func (f *Folder) enqueue(it *file, class Class) {
	f.dequeue(it)
	it.class = class
	if f.holds[it.name] == 0 {
		it.place = f.queues[class].PushFront(it)
		f.queues[class].bytes += it.size
	}
}

func (f *Folder) victim() *file {
	passing := &f.queues[Passing]
	once := &f.queues[Once]
	hot := &f.queues[Hot]
	indexes := &f.queues[Index]
	// Hot files may take half of the limit. Demote the oldest beyond that, or they would keep out what is read now.
	for hot.bytes > f.limits.Max/2 {
		f.enqueue(hot.oldest(), Once)
	}
	switch {
	case passing.bytes > f.limits.Max/PassingShare:
		return passing.oldest()
	case indexes.bytes > f.limits.Max/4 && !f.keepIndexes:
		return indexes.oldest()
	}
	for _, q := range []*queue{once, passing, hot} {
		if q.Len() > 0 {
			return q.oldest()
		}
	}
	if f.keepIndexes {
		return nil
	}
	return indexes.oldest()
}

// Touch records a read. A file becomes Hot only when its first-read byte is read again, since one scan also makes many reads of it.
func (f *Folder) Touch(name string, offset, size int64, sequential bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	it := f.files[name]
	if it == nil {
		return
	}
	class := it.class
	if it.firstRead == 0 {
		it.firstRead = offset + 1
	} else if offset < it.firstRead && it.firstRead <= offset+size {
		class = max(class, Hot)
	}
	if !sequential {
		class = max(class, Once)
	}
	f.enqueue(it, class)
}
