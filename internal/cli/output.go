package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
)

func printJSON(value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		_, err = fmt.Println(visible(string(text)))
	}
	return err
}

// printJSONLine takes a value that was decoded from JSON, and so cannot fail to encode.
func printJSONLine(value any) {
	text, _ := json.Marshal(value)
	fmt.Println(visible(string(text)))
}

// steering matches what can move a terminal's cursor or reorder its text, except for tabs and the ends of lines.
var steering = regexp.MustCompile(`\r\n|[^\P{Cc}\t\n]|[\x{202A}-\x{202E}\x{2066}-\x{2069}]`)

// visible shows control characters as JSON's escapes, so it keeps the meaning of JSON.
func visible(text string) string {
	return steering.ReplaceAllStringFunc(text, func(found string) string {
		if found == "\r\n" {
			return found
		}
		return fmt.Sprintf(`\u%04x`, []rune(found)[0])
	})
}

// plain keeps text from a guest or another user from steering the terminal.
func plain(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

// colours matches the escape sequences that set the colour of text.
var colours = regexp.MustCompile("\x1b\\[[0-9;]*m")

// printable is like plain for the output of a program, whose lines and tabs it keeps.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' || r == '\t' || strconv.IsGraphic(r) {
			return r
		}
		return -1
	}, colours.ReplaceAllString(text, ""))
}

func localTime(t time.Time) string { return t.Local().Format(time.DateTime) }

func humanBytes[N int | int64 | uint64](n N) string {
	if value := float64(n) / (1 << 20); value < 1024 {
		return fmt.Sprintf("%.0f MiB", value)
	}
	return fmt.Sprintf("%.1f GiB", float64(n)/(1<<30))
}

// printTable takes the titles as one text, separated by commas.
func printTable[Item any](w io.Writer, titles string, items []Item, row func(Item) []any) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.ReplaceAll(titles, ",", "\t"))
	for _, item := range items {
		var cells []string
		for _, cell := range row(item) {
			cells = append(cells, plain(fmt.Sprint(cell)))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// listFlags choose the form of a list.
type listFlags struct{ json, quiet bool }

func addListFlags(cmd *cobra.Command) *listFlags {
	f := new(listFlags)
	cmd.Flags().BoolVar(&f.json, "json", false, "print JSON")
	cmd.Flags().BoolVarP(&f.quiet, "quiet", "q", false, "print only IDs")
	cmd.MarkFlagsMutuallyExclusive("json", "quiet")
	return f
}

// printList prints items as the flags ask. The first cell of a row is its ID.
func printList[Item any](f *listFlags, titles string, items []Item, row func(Item) []any) error {
	switch {
	case f.json:
		return printJSON(items)
	case f.quiet:
		for _, item := range items {
			fmt.Println(row(item)[0])
		}
		return nil
	}
	return printTable(os.Stdout, titles, items, row)
}
