import type { VNode } from 'preact'
import { get, url } from '../api'
import { bytes, clock } from '../format'
import { Await, Empty } from '../parts'
import { usePoll } from '../poll'
import type { Sample } from '../types'

interface Props {
  title: string
  samples: Sample[]
  value: (sample: Sample) => number
  limit: number
  show: (value: number) => string
}

function Chart({ title, samples, value, limit, show }: Props): VNode {
  const [first, last] = [samples[0], samples.at(-1)] as [Sample, Sample]
  const x = (sample: Sample): number => (100 * (sample.timestampUnix - first.timestampUnix)) / Math.max(1, last.timestampUnix - first.timestampUnix)
  const line = samples.map((sample) => `${x(sample)},${100 - (100 * value(sample)) / Math.max(limit, 1)}`).join(' ')
  const peak = show(Math.max(...samples.map(value)))
  return (
    <figure class="chart">
      <figcaption class="toolbar">
        <span>
          {title} <strong>{show(value(last))}</strong> <span class="dim">of {show(limit)}</span>
        </span>
        <span class="dim">peak {peak}</span>
      </figcaption>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label={`${title} over time, with a peak of ${peak}`}>
        <path d="M0,0h100M0,25h100M0,50h100M0,75h100M0,100h100" />
        <polygon points={`0,100 ${line} ${x(last)},100`} />
        <polyline points={line} />
      </svg>
      <div class="toolbar dim">
        <span>{clock(1000 * first.timestampUnix)}</span>
        <span>{clock(1000 * last.timestampUnix)}</span>
      </div>
    </figure>
  )
}

export function Charts({ id }: { id: string }): VNode {
  return (
    <Await value={usePoll(id, (signal) => get<Sample[]>(url`/sandboxes/${id}/metrics`, signal), 5)}>
      {(samples) =>
        samples.length ? (
          <div class="halves">
            <Chart title="CPU" samples={samples} value={(s) => s.cpuUsedPct} limit={100} show={(share) => `${share.toFixed(0)}%`} />
            <Chart title="Memory" samples={samples} value={(s) => s.memUsed} limit={Math.max(...samples.map((s) => s.memTotal))} show={bytes} />
          </div>
        ) : (
          <Empty>The first figures come within a few seconds.</Empty>
        )
      }
    </Await>
  )
}
