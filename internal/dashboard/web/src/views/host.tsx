import type { VNode } from 'preact'
import { get, hasStatus, send, url } from '../api'
import { ask, confirmDelete } from '../dialog'
import { bytes, duration, MiB } from '../format'
import { Await, Badge, type Columns, Heading, Meter, Section, Table } from '../parts'
import { usePoll } from '../poll'
import type { ClusterNode, Host, Room } from '../types'
import { latenciesOf, type Latency, percentile } from './latency'

const Memory = ({ room, of }: { room: Room; of: string }): VNode => <Meter label={`Memory of ${of}`} used={(room.totalMiB - room.availableMiB) * MiB} limit={room.totalMiB * MiB} show={bytes} />

function Figures({ all }: { all: Record<string, VNode | string | number> }): VNode {
  return (
    <dl class="facts cards">
      {Object.entries(all).map(([name, value]) => (
        <div>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  )
}

function Capacity({ host }: { host: Host }): VNode {
  const { cache } = host
  const reads = cache.hits + cache.misses
  return (
    <>
      {host.full && <p class="failure">Nothing can start: {host.full}.</p>}
      <Figures
        all={{
          Running: <Meter label="Running sandboxes" used={host.running} limit={host.capacity.sandboxes} />,
          Paused: host.paused,
          Memory: <Memory room={host} of="this host" />,
          VMM: `${host.vmm.vmm} ${host.vmm.version}`,
          Release: host.release,
        }}
      />
      <Section title="Image cache">
        <Figures
          all={{
            Used: <Meter label="Use of the image cache" used={cache.bytes} limit={cache.maxBytes} show={bytes} />,
            Imported: bytes(cache.localBytes),
            Fetched: bytes(cache.fetchedBytes),
            Hits: reads ? `${((100 * cache.hits) / reads).toFixed(1)}%` : '–',
            Pinned: cache.pins?.map((pin) => `${pin.name} (${bytes(pin.bytes)})`).join(', ') || 'nothing',
          }}
        />
      </Section>
    </>
  )
}

function Nodes(): VNode {
  const nodes = usePoll('nodes', (signal) => get<ClusterNode[]>('/nodes', signal).catch((error: unknown) => (hasStatus(error, 404) ? [] : Promise.reject(error))), 5)
  const button = ({ name, state }: ClusterNode): VNode =>
    state === 'draining' ? (
      <button onClick={() => ask({ title: `Undrain ${name}`, action: 'Undrain', atOnce: true, run: () => send('DELETE', url`/nodes/${name}/drain`) })}>Undrain</button>
    ) : (
      <button onClick={() => confirmDelete(name, 'Its sandboxes move to other nodes, which cuts their connections.', () => send('POST', url`/nodes/${name}/drain`), 'Drain')}>Drain</button>
    )
  const columns: Columns<ClusterNode> = [
    ['Name', (node) => node.name],
    ['State', (node) => <Badge state={node.state} />],
    ['Address', (node) => node.address],
    ['Running', (node) => <Meter label={`Sandboxes on ${node.name}`} used={node.running.sandboxes} limit={node.capacity.sandboxes} />],
    ['Paused', (node) => node.paused],
    ['Memory', (node) => <Memory room={node} of={node.name} />],
    ['', button],
  ]
  return (
    <Section title="Nodes">
      <Await value={nodes}>{(rows) => <Table rows={rows} id={(node) => node.name} columns={columns} empty="This server is not in a cluster." />}</Await>
    </Section>
  )
}

function Latencies(): VNode {
  const latencies = usePoll('metrics', async (signal) => latenciesOf(await (await send('GET', '/metrics', undefined, signal)).text()), 10)
  const within = (row: Latency, share: number): string => (Number.isFinite(percentile(row, share)) ? `≤ ${duration(percentile(row, share))}` : `> ${duration(row.buckets.at(-2)?.[0] ?? 0)}`)
  const columns: Columns<Latency> = [
    ['Operation', (row) => row.operation.replaceAll('_', ' ')],
    ['Count', (row) => row.count.toLocaleString()],
    ...[50, 90, 99].map((share): Columns<Latency>[number] => [`p${share}`, (row) => within(row, share / 100)]),
  ]
  return (
    <Section title="Latency" action={<span class="dim">of what has succeeded on this host since its API service started</span>}>
      <Await value={latencies}>{(rows) => <Table rows={rows} id={(row) => row.operation} columns={columns} empty="Nothing has been asked of it yet." />}</Await>
    </Section>
  )
}

export function HostView(): VNode {
  return (
    <>
      <Heading title="Host" />
      <Await value={usePoll('host', (signal) => get<Host>('/host', signal), 5)}>{(host) => <Capacity host={host} />}</Await>
      <Latencies />
      <Nodes />
    </>
  )
}
