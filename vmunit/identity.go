package vmunit

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Identity is what a snapshot must share with the host that restores it.
type Identity struct {
	VMM     string `json:"vmm"`
	Version string `json:"version"`
	// CPU is the vendor, and after a space the model.
	CPU string `json:"cpu"`
	// Features is zero where they are not known.
	Features Features `json:"features,omitempty"`
	// Template is the hash of the CPU template that guests are booted with, if there is one.
	Template string `json:"template,omitempty"`
	// Emulated is set when the guest's CPU is emulated in software.
	Emulated bool `json:"emulated"`
}

// String returns the form in which records store an identity.
func (i Identity) String() string {
	text := i.VMM + "/" + i.Version + "/" + i.CPU
	if i.Features == 0 && i.Template == "" {
		return text
	}
	return fmt.Sprintf("%s/%x/%s", text, uint64(i.Features), i.Template)
}

// ParseIdentity undoes String.
func ParseIdentity(text string) (i Identity) {
	var features string
	for _, field := range [...]*string{&i.VMM, &i.Version, &i.CPU, &features, &i.Template} {
		*field, text, _ = strings.Cut(text, "/")
	}
	mask, _ := strconv.ParseUint(features, 16, 64)
	i.Features = Features(mask)
	return i
}

// CheckCPU says why this host's CPU cannot continue a guest that was booted on another host, or returns nil.
func (i Identity) CheckCPU(booted Identity) error {
	vendor := func(i Identity) string {
		name, _, _ := strings.Cut(i.CPU, " ")
		return name
	}
	switch missing := booted.Features &^ i.Features; {
	case booted.Template != "" && booted.Template == i.Template && vendor(booted) == vendor(i):
		return nil
	case booted.CPU != i.CPU:
		return fmt.Errorf("it was taken on the CPU %q, and this host has %q", booted.CPU, i.CPU)
	case missing != 0 && i.Features != 0:
		return fmt.Errorf("its guest may use %s, which this host's CPU lacks or has turned off", missing)
	}
	return nil
}

// Runs reports whether this host's current VMM can continue a guest that was booted on another.
func (i Identity) Runs(booted Identity) bool {
	return i.VMM == booted.VMM && i.Version == booted.Version && i.CheckCPU(booted) == nil
}

// AcceptsTemplate reports whether a template that was made for the identity madeFor can stay in use, and need not be made again for this host.
func (i Identity) AcceptsTemplate(madeFor string) bool {
	booted := ParseIdentity(madeFor)
	return i.Runs(booted) && i.Template == booted.Template
}

// Features is a set of CPU features. A guest detects them once, at boot, so a host that restores it must have them all.
// Firmware, microcode or a hypervisor can hide some on a CPU of the same model.
type Features uint64

// featureNames are the flags of /proc/cpuinfo, by bit. Snapshots store the bits, so names are only ever added at the end.
// It lacks those that a host's kernel may leave out of that file while guests still get them, such as pcid and rdseed.
var featureNames = []string{
	"ssse3", "sse4_1", "sse4_2", "sse4a", "popcnt", "cx16", "movbe", "abm", "bmi1", "bmi2", "adx", "aes", "pclmulqdq", "sha_ni",
	"rdrand", "rdtscp", "rdpid", "fsgsbase", "smep", "smap", "pku", "rtm", "clflushopt", "clwb", "movdiri", "movdir64b", "serialize",
	"xsave", "xsaveopt", "xsavec", "xsaves", "avx", "avx2", "fma", "f16c", "gfni", "vaes", "vpclmulqdq", "avx_vnni",
	"avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl", "avx512ifma", "avx512vbmi", "avx512_vbmi2", "avx512_vnni",
	"avx512_bitalg", "avx512_vpopcntdq", "avx512_bf16", "avx512_fp16", "amx_tile", "amx_int8", "amx_bf16",
}

// FeaturesOf returns the features among the flags of /proc/cpuinfo.
func FeaturesOf(flags []string) (f Features) {
	for bit, name := range featureNames {
		if slices.Contains(flags, name) {
			f |= 1 << bit
		}
	}
	return f
}

func (f Features) String() string {
	var names []string
	for bit, name := range featureNames {
		if f&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	if f>>len(featureNames) != 0 {
		names = append(names, "features that a later release knows")
	}
	return strings.Join(names, ", ")
}
