package sandbox

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"agentenv/internal/admission"
)

func TestTheRecordsOfATeamHaveALimit(t *testing.T) {
	var index Index
	heavy := Spec{Team: "heavy", Metadata: map[string]string{"text": strings.Repeat("x", admission.MaxFootprint/64)}}
	for i := range 63 {
		if err := index.checkFootprint(&heavy); err != nil {
			t.Fatal(err)
		}
		index.Put(&Sandbox{ID: fmt.Sprint(i), State: Paused, Spec: heavy})
	}
	if err := index.checkFootprint(&heavy); !errors.Is(err, admission.ErrQuota) {
		t.Errorf("one too many gave %v", err)
	}
	other := index.checkFootprint(&Spec{Team: "other", Metadata: heavy.Metadata})
	index.Remove("0")
	if err := errors.Join(other, index.checkFootprint(&heavy)); err != nil {
		t.Error(err)
	}
}
