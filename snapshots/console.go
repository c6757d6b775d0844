package snapshots

import "sync"

const tailSize = 16 << 10

// tail keeps the end of a VMM's output, which includes the guest's console and so has no natural bound.
type tail struct {
	mu   sync.Mutex
	data []byte
}

func (t *tail) file() *file {
	return &file{size: func() int64 { return 0 }, write: func(p []byte, _ int64) error {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.data = append(t.data, p[max(0, len(p)-tailSize):]...)
		t.data = t.data[max(0, len(t.data)-tailSize):]
		return nil
	}}
}

// Console returns the last output of a slot's VMM.
func (s *Store) Console(name string) (string, error) {
	sl, err := s.slot(name)
	if err != nil {
		return "", err
	}
	sl.console.mu.Lock()
	defer sl.console.mu.Unlock()
	return string(sl.console.data), nil
}
