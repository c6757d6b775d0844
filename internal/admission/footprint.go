package admission

import "fmt"

// MaxFootprint bounds the memory that the records of one team's sandboxes take, and likewise those of its templates.
// Without it, only the disk would bound the paused ones.
const MaxFootprint = 512 << 20

// MapFootprint estimates the memory that a map of strings takes.
func MapFootprint(pairs map[string]string) (bytes int) {
	const perEntry = 96
	for key, value := range pairs {
		bytes += perEntry + len(key) + len(value)
	}
	return bytes
}

// CheckFootprint refuses records that would take more than MaxFootprint.
func CheckFootprint(records string, bytes int) error {
	if bytes > MaxFootprint {
		return fmt.Errorf("%w of %d MiB for the records of its %s; delete some", ErrQuota, MaxFootprint>>20, records)
	}
	return nil
}
