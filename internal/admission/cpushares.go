package admission

import (
	"context"
	"log/slog"
	"math/bits"
	"time"

	"agentenv/internal/pace"
	"agentenv/vmunit"
)

const weightTimeout = 10 * time.Second

// shareCPUs keeps the weights of each team's busy guests at about the weight of one guest together, until ctx ends.
// Weights matter only while the CPUs are all busy. A slice for each team would need none, but a slot starts before it has a team.
func (m *Monitor) shareCPUs(ctx context.Context) {
	for pace.Sleep(ctx, monitorInterval) {
		for g, weight := range m.changedWeights() {
			setting, cancel := context.WithTimeout(ctx, weightTimeout)
			err := g.SetCPUWeight(setting, weight)
			cancel()
			if err != nil {
				slog.Debug("cannot set a guest's share of the CPUs", "error", err)
				break
			}
			m.mu.Lock()
			g.weight = weight
			m.mu.Unlock()
		}
	}
}

// changedWeights leaves idle guests as they are, and goes by powers of two, since each change is a call to systemd.
func (m *Monitor) changedWeights() map[*watched]int {
	m.mu.Lock()
	defer m.mu.Unlock()
	busy := map[string]uint{}
	for _, g := range m.guests {
		count := busy[g.Team()]
		if g.busy {
			count++
		}
		busy[g.Team()] = count
	}
	changed := map[*watched]int{}
	for _, g := range m.guests {
		weight := vmunit.DefaultCPUWeight
		if len(busy) > 1 {
			weight = max(1, weight>>bits.Len(busy[g.Team()]-1))
		}
		if g.busy && weight != g.weight {
			changed[g] = weight
		}
	}
	return changed
}
