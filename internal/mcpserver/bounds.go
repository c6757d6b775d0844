package mcpserver

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

// maxMessage bounds an error's message, and any other text that only describes something.
const maxMessage = 1000

// ends keeps the first and the last size bytes of what is written to it.
type ends struct {
	size       int
	head, tail []byte
	total      int64
}

func (e *ends) Write(p []byte) (int, error) {
	e.total += int64(len(p))
	e.head = append(e.head, p[:min(len(p), e.size-len(e.head))]...)
	e.tail = append(e.tail, p[max(0, len(p)-e.size):]...)
	e.tail = e.tail[max(0, len(e.tail)-e.size):]
	return len(p), nil
}

// text returns up to limit bytes, which is at most size, with a mark where the middle is left out.
func (e *ends) text(limit int) string {
	if e.total <= int64(limit) {
		return readable(e.head)
	}
	head, tail := wholeCharacters(e.head[:limit/2]), e.tail[len(e.tail)-limit/2:]
	tail = tail[partialStart(tail):]
	return readable(head) + gap(e.total-int64(len(head)+len(tail))) + readable(tail)
}

func gap(bytes int64) string { return fmt.Sprintf("\n[... %d bytes left out ...]\n", bytes) }

// readable replaces what is not text by a character of one byte, so that binary output does not grow.
func readable(data []byte) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' && !strings.ContainsRune("\t\n\r\x1b", r) {
			return '?'
		}
		return r
	}, strings.ToValidUTF8(string(data), "?"))
}

// wholeCharacters drops a character of which only the start is there.
func wholeCharacters(data []byte) []byte {
	for at := len(data) - 1; at >= max(0, len(data)-utf8.UTFMax); at-- {
		if utf8.RuneStart(data[at]) {
			if !utf8.FullRune(data[at:]) {
				return data[:at]
			}
			break
		}
	}
	return data
}

// partialStart is the length of a character of which only the end is there.
func partialStart(data []byte) (n int) {
	for n < min(len(data), utf8.UTFMax-1) && !utf8.RuneStart(data[n]) {
		n++
	}
	return n
}

// clip leaves out the middle of a text that is longer than limit.
func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	e := ends{size: limit}
	_, _ = e.Write([]byte(text))
	return e.text(limit)
}

// fit returns the first items that have room in limit bytes. One item always has room, so that paging gets on.
func fit[Item any](items []Item, limit int) []Item {
	for i, item := range items {
		size := len(asJSON(item)) + 1
		if size > limit && i > 0 {
			return items[:i]
		}
		limit -= size
	}
	return append([]Item{}, items...)
}

// paging is the argument of a tool that lists.
type paging struct {
	Skip int `json:"skip,omitempty" jsonschema:"how many to leave out at the start, to get the rest of a long list"`
}

var pagingRules = rules{"skip": atLeast(0)}

// page is the part of a list that one result has.
type page[Item any] struct {
	Items []Item `json:"items"`
	Total int    `json:"total"`
	Note  string `json:"note,omitempty"`
}

func pageOf[From, Item any](all []From, p paging, limit int, describe func(From) Item) page[Item] {
	var items []Item
	for _, from := range all[min(p.Skip, len(all)):] {
		items = append(items, describe(from))
	}
	out := page[Item]{Total: len(all)}
	if out.Items = fit(items, limit); len(out.Items) < len(items) {
		out.Note = fmt.Sprintf("There are %d more. Call again with skip %d.", len(items)-len(out.Items), p.Skip+len(out.Items))
	}
	return out
}
