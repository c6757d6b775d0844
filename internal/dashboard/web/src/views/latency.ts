// Percentiles from the histogram in /metrics.

export interface Latency {
  operation: string
  count: number
  /** The upper bound of each bucket in seconds, with the number of operations up to it. */
  buckets: [number, number][]
}

export function latenciesOf(metrics: string): Latency[] {
  const rows = [...metrics.matchAll(/^agentenv_operation_duration_seconds_bucket\{operation="(\w+)",outcome="ok",le="([^"]+)"\} (\S+)$/gm)]
  return [...Map.groupBy(rows, (row) => row[1] ?? '')].map(([operation, own]) => {
    const buckets = own.map((row): [number, number] => [Number(row[2]?.replace('+Inf', 'Infinity')), Number(row[3])])
    return { operation, buckets, count: buckets.at(-1)?.[1] ?? 0 }
  })
}

/** Returns the bound that a share of the operations stayed within. Anything finer would be made up. */
export const percentile = ({ buckets, count }: Latency, share: number): number => buckets.find(([, upTo]) => upTo >= share * count)?.[0] ?? Infinity
