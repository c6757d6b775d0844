import type { VNode } from 'preact'
import { useState } from 'preact/hooks'
import { Link } from 'wouter-preact'
import { url } from '../api'
import { bytes, MiB, when } from '../format'
import { Await, Badge, Chips, type Columns, Heading, Pager, SandboxLink, Table, usePage } from '../parts'
import { useQuery } from '../query'
import type { Sandbox } from '../types'
import { Actions, CreateButton } from './actions'

/** A search has KEY=VALUE pairs, and may have the start of an ID. */
function filterOf(query: URLSearchParams): URLSearchParams {
  const filter = new URLSearchParams({ state: query.get('state') ?? 'running,paused,lost', template: query.get('template') ?? '' })
  const pairs = new URLSearchParams()
  for (const word of query.get('search')?.match(/\S+/g) ?? []) {
    const at = word.indexOf('=')
    if (at < 0) filter.set('idPrefix', word)
    else pairs.set(encodeURIComponent(word.slice(0, at)), encodeURIComponent(word.slice(at + 1)))
  }
  filter.set('metadata', String(pairs))
  return filter
}

const FirstSandbox = (): VNode => (
  <>
    <p>There are no sandboxes yet. These three lines make one:</p>
    <pre class="snippet">{`pip install e2b\neval "$(sudo agentenv env)"\npython -c 'from e2b import Sandbox; Sandbox.create()'`}</pre>
  </>
)

function Search(): VNode {
  const [query, set] = useQuery()
  const control = (name: string) => ({
    value: query.get(name) ?? '',
    onInput: (event: { currentTarget: { value: string } }) => set({ [name]: event.currentTarget.value, page: null }, true),
  })
  return (
    <search class="row">
      <input class="wide" type="search" aria-label="Search" placeholder="KEY=VALUE, or the start of an ID" {...control('search')} />
      <input type="search" aria-label="Template" placeholder="Template" {...control('template')} />
      <select aria-label="State" {...control('state')}>
        <option value="">Any state</option>
        <option>running</option>
        <option>paused</option>
        <option>lost</option>
      </select>
    </search>
  )
}

export function SandboxesView(): VNode {
  const [query] = useQuery()
  const page = usePage<Sandbox>('page', '/v2/sandboxes', filterOf(query))
  const [picked, setPicked] = useState<string[]>([])
  const rows = page.data?.items ?? []
  const chosen = rows.filter((row) => picked.includes(row.sandboxID))
  const box = (label: string, ids: string[]): VNode => {
    const checked = ids.every((id) => picked.includes(id))
    const rest = picked.filter((id) => !ids.includes(id))
    return <input type="checkbox" aria-label={label} checked={checked} onChange={() => setPicked(checked ? rest : [...rest, ...ids])} />
  }
  const all = rows.map((row) => row.sandboxID)
  const columns: Columns<Sandbox> = [
    [box('Select all on this page', all), (s) => box(`Select ${s.sandboxID}`, [s.sandboxID])],
    ['ID', (s) => <SandboxLink id={s.sandboxID} />],
    ['State', (s) => <Badge state={s.state} />],
    ['Template', (s) => s.alias ?? s.templateID],
    ['Labels', (s) => <Chips labels={s.metadata} />],
    ['Size', (s) => `${s.cpuCount} CPU · ${bytes((s.memoryMB ?? 0) * MiB)}`],
    ['Started', (s) => when(s.startedAt)],
    ['Ends', (s) => when(s.state === 'running' ? s.endAt : undefined)],
    ['', (s) => <Link href={url`/tree?of=${s.sandboxID}`}>Tree</Link>],
  ]
  return (
    <>
      <Heading title="Sandboxes">
        <CreateButton template="base" primary>
          New sandbox
        </CreateButton>
      </Heading>
      <div class="toolbar">
        <Search />
        <Actions targets={chosen.map((s) => ({ id: s.sandboxID, state: s.state }))} />
      </div>
      <Await value={page}>
        {({ next }) => (
          <>
            <Table rows={rows} id={(s) => s.sandboxID} columns={columns} empty={query.size ? 'No sandbox matches.' : <FirstSandbox />} />
            <Pager name="page" next={next} />
          </>
        )}
      </Await>
    </>
  )
}
