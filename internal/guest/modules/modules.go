// Package modules finds kernel modules, and the order to load them in, from the indexes that depmod writes.
package modules

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
)

func canonical(name string) string { return strings.ReplaceAll(name, "-", "_") }

// Name returns the module that a file holds.
func Name(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return canonical(name)
}

// Resolve returns the files to load, in order, for modules given by name or alias. Built-in ones need none.
func Resolve(tree fs.FS, names ...string) ([]string, error) {
	index, err := fs.ReadFile(tree, "modules.dep")
	if err != nil {
		return nil, err
	}
	needs := map[string][]string{}
	for line := range strings.Lines(string(index)) {
		file, deps, _ := strings.Cut(line, ":")
		files := append([]string{file}, strings.Fields(deps)...)
		slices.Reverse(files)
		needs[Name(file)] = files
	}
	var order []string
	for _, name := range names {
		found := []string{canonical(name)}
		if needs[found[0]] == nil {
			if found, err = lookUp(tree, name); err != nil {
				return nil, err
			}
		}
		for _, module := range found {
			for _, file := range needs[module] {
				if !slices.Contains(order, file) {
					order = append(order, file)
				}
			}
		}
	}
	return order, nil
}

// lookUp returns the modules that have name as an alias, or none if it is built in.
func lookUp(tree fs.FS, name string) ([]string, error) {
	builtin, err := fs.ReadFile(tree, "modules.builtin")
	if err != nil {
		return nil, err
	}
	for file := range strings.Lines(string(builtin)) {
		if Name(file) == canonical(name) {
			return nil, nil
		}
	}
	aliases, err := fs.ReadFile(tree, "modules.alias")
	if err != nil {
		return nil, err
	}
	var found []string
	for line := range strings.Lines(string(aliases)) {
		if f := strings.Fields(line); len(f) == 3 && f[0] == "alias" {
			if ok, _ := path.Match(f[1], name); ok || canonical(f[1]) == canonical(name) {
				found = append(found, canonical(f[2]))
			}
		}
	}
	if found == nil {
		return nil, fmt.Errorf("the kernel has no module %s", name)
	}
	return found, nil
}
