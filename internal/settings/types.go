package settings

import (
	"encoding"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
)

// checkTypes compares what a file has with what each setting takes. The decoder would do so in Go's terms, and not always with a line.
func checkTypes(written map[string]any) []error {
	return checkTable("", reflect.TypeFor[Settings](), written)
}

// forms describes the types that are written as text.
var forms = map[reflect.Type]string{
	reflect.TypeFor[Size]():         `a size such as "20GiB", "1.5TiB" or "500MB"`,
	reflect.TypeFor[netip.Addr]():   `an address such as "192.0.2.53"`,
	reflect.TypeFor[netip.Prefix](): `a range such as "10.1.2.0/24" or "10.1.2.3/32"`,
}

var kinds = map[reflect.Kind]string{
	reflect.Bool: "true or false, without quotes", reflect.Int: "a whole number without quotes", reflect.Float64: "a number without quotes",
	reflect.String: "text in quotes", reflect.Slice: "a list in square brackets", reflect.Map: "a table", reflect.Struct: "a table of settings",
}

func checkTable(prefix string, table reflect.Type, written map[string]any) (errs []error) {
	fields := reflect.VisibleFields(table)
	seen := map[string]bool{}
	for _, key := range slices.Sorted(maps.Keys(written)) {
		name := strings.ToLower(key) // as the decoder matches them
		i := slices.IndexFunc(fields, func(f reflect.StructField) bool { return f.Tag.Get("toml") == name })
		switch {
		case i < 0 || name == "" || name == "-":
			errs = append(errs, unknownError(prefix+key))
		case seen[name] && fields[i].Type.Kind() != reflect.Struct:
			errs = append(errs, fmt.Errorf("%s is set twice, in different cases", prefix+name))
		default:
			errs = append(errs, checkValue(prefix+name, fields[i].Type, written[key])...)
		}
		seen[name] = true
	}
	return errs
}

// unknownError is the name of a setting that does not exist.
type unknownError string

func (e unknownError) Error() string {
	return "there is no setting " + strings.Trim(fmt.Sprintf("%+.80q", string(e)), `"`)
}

func checkValue(name string, want reflect.Type, value any) (errs []error) {
	if form, ok := forms[want]; ok {
		return []error{require(hasForm(want, value), "%s takes %s, not %s", name, form, describe(value))}
	}
	fits := false
	switch v := value.(type) {
	case map[string]any:
		if want.Kind() == reflect.Struct {
			return checkTable(name+".", want, v)
		}
		fits = want.Kind() == reflect.Map
		if fits {
			for _, key := range slices.Sorted(maps.Keys(v)) {
				errs = append(errs, checkValue(fmt.Sprintf("%s for %q", name, key), want.Elem(), v[key])...)
			}
		}
	case []any:
		fits = want.Kind() == reflect.Slice
		if fits {
			for _, item := range v {
				errs = append(errs, checkValue(name, want.Elem(), item)...)
			}
		}
	case int64:
		fits = want.Kind() == reflect.Int || want.Kind() == reflect.Float64
	default:
		fits = reflect.TypeOf(value) == want
	}
	return append(errs, require(fits, "%s takes %s, not %s", name, kinds[want.Kind()], describe(value)))
}

func hasForm(want reflect.Type, value any) bool {
	switch value.(type) {
	case string, int64:
		return reflect.New(want).Interface().(encoding.TextUnmarshaler).UnmarshalText(fmt.Append(nil, value)) == nil
	}
	return false
}

func describe(value any) string {
	switch v := value.(type) {
	case string:
		return fmt.Sprintf("%.80q", v)
	case float64:
		return fmt.Sprintf("the decimal number %v", v)
	case []any:
		return "a list"
	case map[string]any:
		return "a table"
	}
	return fmt.Sprint(value)
}
