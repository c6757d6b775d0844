package httpapi

import (
	"maps"
	"os"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gopkg.in/yaml.v3"

	"agentenv/internal/auth"
	"agentenv/internal/cluster/membership"
)

type schema struct {
	Ref        string   `yaml:"$ref"`
	AllOf      []schema `yaml:"allOf"`
	Properties map[string]any
}

type description struct {
	Paths      map[string]map[string]any
	Components struct{ Schemas map[string]schema }
}

func readDescription(t *testing.T) (d description) {
	t.Helper()
	text, err := os.ReadFile("../docs/openapi.yaml")
	if err == nil {
		err = yaml.Unmarshal(text, &d)
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, ref := range regexp.MustCompile(`#/components/schemas/(\w+)`).FindAllSubmatch(text, -1) {
		if _, ok := d.Components.Schemas[string(ref[1])]; !ok {
			t.Errorf("there is no schema %s", ref[1])
		}
	}
	return d
}

func sameSet(t *testing.T, what string, described, served []string) {
	t.Helper()
	slices.Sort(described)
	if slices.Sort(served); !slices.Equal(described, served) {
		t.Errorf("%s:\ndescribed %v\nserved    %v", what, described, served)
	}
}

func TestOpenAPIHasEveryRoute(t *testing.T) {
	described, served := []string{}, []string{"POST " + sessionPath} // it takes no key, and so is not with the others
	for path, item := range readDescription(t).Paths {
		for method := range item {
			if method != "parameters" {
				described = append(described, strings.ToUpper(method)+" "+path)
			}
		}
	}
	for _, rt := range append(New(Config{}).routes(), sessionRoutes{}.routes()...) {
		served = append(served, rt.method+" "+rt.path)
	}
	sameSet(t, "routes", described, served)
}

func (d description) properties(name string) []string {
	s := d.Components.Schemas[name]
	names := slices.Collect(maps.Keys(s.Properties))
	for _, part := range s.AllOf {
		names = append(names, d.properties(path.Base(part.Ref))...)
	}
	return names
}

func TestOpenAPIHasEveryField(t *testing.T) {
	d := readDescription(t)
	for name, value := range map[string]any{
		"Error": Error{}, "Create": createRequest{}, "Network": networkFields{}, "Connection": Connection{}, "Listed": Listed{},
		"Detail": Detail{}, "Forked": Forked{}, "Metric": metric{}, "LogEntry": logEntry{}, "Snapshot": Snapshot{},
		"Build": buildInfo{}, "Template": Template{}, "Quota": auth.Quota{}, "Team": Team{}, "Key": NewKey{}, "Node": membership.Info{},
		"Reserve": reserveRequest{}, "Reserved": Reserved{}, "Recipe": BuildRequest{}, "BuildStatus": BuildStatus{},
		"Secret": Secret{}, "SecretValue": SecretValue{}, "Volume": Volume{}, "VolumeMount": VolumeMount{}, "EgressProxy": egressProxy{},
		"HistoryEntry": HistoryEntry{}, "Ending": Ending{}, "FileChange": FileChange{}, "FileState": FileState{},
	} {
		var served []string
		for _, field := range reflect.VisibleFields(reflect.TypeOf(value)) {
			if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" {
				served = append(served, key)
			}
		}
		sameSet(t, name, d.properties(name), served)
	}
}
