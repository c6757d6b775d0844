package admission

import (
	"context"
	"log/slog"
	"math/bits"
	"time"

	"agentenv/vmunit"
)

// weighingTime is how long weights are set from one reading. The rest are set from the next.
const weighingTime = 10 * time.Second

// shareCPUsLocked keeps the weights of each team's busy guests at about the weight of one guest together.
// Weights matter only while the CPUs are all busy. A slice for each team would need none, but a slot starts before it has a team.
func (m *Monitor) shareCPUsLocked(ctx context.Context) {
	changed := m.changedWeightsLocked()
	if len(changed) == 0 || !m.weighing.TryLock() {
		return
	}
	m.jobs.Go(func() {
		defer m.weighing.Unlock()
		ctx, cancel := context.WithTimeout(ctx, weighingTime)
		defer cancel()
		for g, weight := range changed {
			if err := g.SetCPUWeight(ctx, weight); err != nil {
				slog.Debug("cannot set a guest's share of the CPUs", "error", err)
				return
			}
			m.mu.Lock()
			g.weight = weight
			m.mu.Unlock()
		}
	})
}

// changedWeightsLocked leaves idle guests as they are, and goes by powers of two, since each change is a call to systemd.
func (m *Monitor) changedWeightsLocked() map[*watched]int {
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
