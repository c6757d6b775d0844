package imagemirror

import (
	"encoding/json"
	"regexp"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"agentenv/imagecache"
)

// Port is where a guest finds its mirror, on loopback. BuildKit applies a source policy again and again until no rule
// matches, so the rules must leave the mirror's own names alone. With this port, which no registry has, a simple pattern does that.
const Port = 1

// In the mirror, HOST:PORT/PATH@sha256:HEX is called 127.0.0.1:1/HOST__PORT/PATH:sha256-HEX. A digest becomes a tag because
// Docker would check it against the manifest, which is the mirror's own.
var prefix = "127.0.0.1:" + strconv.Itoa(Port) + "/"

// Reference returns what the mirror calls an image.
func Reference(reference string) (string, error) {
	ref, err := imagecache.ParseReference(reference)
	if err != nil {
		return "", err
	}
	host := strings.Replace(ref.Context().RegistryStr(), name.DefaultRegistry, "docker.io", 1)
	return prefix + strings.ReplaceAll(strings.ToLower(host), ":", "__") + "/" + ref.Context().RepositoryStr() + ":" + strings.ReplaceAll(ref.Identifier(), ":", "-"), nil
}

var digestTag = regexp.MustCompile(`^sha256-([0-9a-f]{64})$`)

// originalReference is the reverse of Reference.
func originalReference(repository, tag string) string {
	host, path, _ := strings.Cut(repository, "/")
	repository = strings.Replace(host, "__", ":", 1) + "/" + path
	if digest := digestTag.FindStringSubmatch(tag); digest != nil {
		return repository + "@sha256:" + digest[1]
	}
	return repository + ":" + tag
}

var mirrorName = regexp.MustCompile(regexp.QuoteMeta(prefix) + `([^/_\s]+)(__(\d+))?`)

// OriginalNames gives the images in BuildKit's output the names that the Dockerfile has for them.
func OriginalNames(text string) string {
	return mirrorName.ReplaceAllStringFunc(text, func(found string) string {
		return strings.Replace(strings.TrimPrefix(found, prefix), "__", ":", 1)
	})
}

// SourcePolicy returns BuildKit's source policy that sends every pull to the mirror.
func SourcePolicy() json.RawMessage {
	var rules []map[string]any
	for _, host := range [][2]string{{`(?P<host>[^/:]+)`, "${host}"}, {`(?P<host>[^/:]+):(?P<port>[2-9]|\d\d+)`, "${host}__${port}"}} {
		for _, version := range [][2]string{{`(?::[^@]+)?@sha256:(?P<hex>\w+)`, ":sha256-${hex}"}, {`(?P<tag>:[^@]+)?`, "${tag}"}} {
			rules = append(rules, map[string]any{
				"action":   "CONVERT",
				"selector": map[string]string{"match_type": "REGEX", "identifier": "^docker-image://" + host[0] + "/(?P<path>[^:@]+)" + version[0] + "$"},
				"updates":  map[string]string{"identifier": "docker-image://" + prefix + host[1] + "/${path}" + version[1]},
			})
		}
	}
	policy, _ := json.Marshal(map[string]any{"rules": rules}) // only strings
	return policy
}
