package mcpgateway

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"gopkg.in/yaml.v3"

	"agentenv/internal/durable"
)

const (
	catalogVariable = "MCP_CATALOG_URL"
	dockerCatalog   = "https://desktop.docker.com/mcp/catalog/v2/catalog.yaml"
	maxCatalogBytes = 32 << 20
	catalogPatience = 30 * time.Second
)

// mcpAffix is what the SDKs leave out of the catalog's names.
var mcpAffix = regexp.MustCompile(`^mcp-|-mcp(-server)?$`)

// fold makes a name the same in camelCase, snake_case and kebab-case.
func fold(name string) string { return strings.ToLower(punctuation.ReplaceAllString(name, "")) }

// catalog is Docker's MCP catalog, which is fetched when a name first needs it.
type catalog struct {
	url string
	// dir has the entries whose images have been pulled ahead. They stay as they were, since an entry names its image by digest.
	dir string
	// An entry is decoded only when asked for, so that an odd one spoils no other.
	entries map[string]yaml.Node
}

func (c *catalog) keptFile(name string) string { return filepath.Join(c.dir, fold(name)+".json") }

func (c *catalog) keep(name string, entries []entry) error {
	data, err := json.Marshal(entries)
	if err == nil {
		err = os.MkdirAll(c.dir, 0o755)
	}
	if err != nil {
		return err
	}
	return durable.WriteFile(c.keptFile(name), data, 0o644)
}

// lookUp prefers the entries that were kept.
func (c *catalog) lookUp(ctx context.Context, name string) (entries []entry, err error) {
	data, err := os.ReadFile(c.keptFile(name))
	if errors.Is(err, fs.ErrNotExist) {
		return c.published(ctx, name)
	} else if err == nil {
		err = json.Unmarshal(data, &entries)
	}
	return entries, err
}

// published returns the entries that a name can mean. One that has the very name is first.
func (c *catalog) published(ctx context.Context, name string) ([]entry, error) {
	if c.entries == nil {
		if err := c.fetch(ctx); err != nil {
			return nil, fmt.Errorf("read the catalog that %s names, by default Docker's: %w", catalogVariable, err)
		}
	}
	var found []entry
	for _, key := range slices.Sorted(maps.Keys(c.entries)) {
		at := len(found)
		if fold(key) == fold(name) {
			at = 0
		} else if fold(mcpAffix.ReplaceAllString(key, "")) != fold(name) {
			continue
		}
		var e entry
		node := c.entries[key]
		if err := node.Decode(&e); err != nil {
			return nil, fmt.Errorf("its entry in the catalog is malformed: %w", err)
		}
		e.Name = key
		found = slices.Insert(found, at, e)
	}
	if len(found) == 0 {
		return nil, errors.New("the catalog has no such name")
	}
	return found, nil
}

func (c *catalog) fetch(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, catalogPatience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url, nil)
	if err != nil {
		return errors.New("its URL is malformed")
	}
	response, err := http.DefaultClient.Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return failure.Err // without the URL, which may have a credential
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answered with status %d", request.URL.Host, response.StatusCode)
	}
	data, err := io.ReadAll(io.LimitReader(response.Body, maxCatalogBytes+1))
	if err != nil {
		return err
	} else if len(data) > maxCatalogBytes {
		return fmt.Errorf("it is over the limit of %d MiB", maxCatalogBytes>>20)
	}
	var file struct{ Registry map[string]yaml.Node }
	if yaml.Unmarshal(data, &file) != nil || file.Registry == nil {
		return errors.New("it is not YAML or JSON with the servers under the key registry")
	}
	c.entries = file.Registry
	return nil
}
