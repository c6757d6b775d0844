import type { VNode } from 'preact'
import { useRef } from 'preact/hooks'
import { Link } from 'wouter-preact'
import { get, send, url } from '../api'
import { confirmDelete } from '../dialog'
import { bytes, MiB, visible, when } from '../format'
import { Await, Badge, Chips, type Columns, Empty, ForMembers, Heading, Pager, SandboxLink, Section, Table, useCaller, usePage } from '../parts'
import { usePoll } from '../poll'
import type { Job, LogEntry, Snapshot, Template } from '../types'
import { CreateButton } from './actions'
import { LogLines } from './sandbox'

interface ListProps<T> {
  title: string
  path: string
  id: (row: T) => string
  columns: Columns<T>
  empty: string
}

function List<T>({ title, path, ...table }: ListProps<T>): VNode {
  const name = title.toLowerCase()
  return (
    <Section title={title}>
      <Await value={usePage<T>(name, path)}>
        {({ items, next }) => (
          <>
            <Table rows={items} {...table} />
            <Pager name={name} next={next} />
          </>
        )}
      </Await>
    </Section>
  )
}

function Buttons({ name, reference, mayDelete }: { name: string; reference: string; mayDelete: boolean }): VNode {
  return (
    <ForMembers>
      <CreateButton template={reference}>Start</CreateButton>
      <button
        disabled={!mayDelete}
        aria-label={`Delete ${name}`}
        onClick={() => confirmDelete(name, 'Nothing can start from it any more. Sandboxes that exist go on.', () => send('DELETE', url`/templates/${reference}`))}
      >
        Delete
      </button>
    </ForMembers>
  )
}

export function TemplatesView(): VNode {
  const { operator } = useCaller()
  const nameOf = (t: Template): string => (t.public ? t.names[0] : t.aliases[0]) ?? t.templateID
  const templates: Columns<Template> = [
    ['Name', nameOf],
    ['Size', (t) => `${t.cpuCount} CPU · ${bytes(t.memoryMB * MiB)}`],
    ['Sandboxes', (t) => <Link href={url`/sandboxes?template=${nameOf(t)}`}>{t.spawnCount}</Link>],
    ['Updated', (t) => when(t.updatedAt)],
    ['', (t) => <Buttons name={nameOf(t)} reference={nameOf(t)} mayDelete={operator || !t.public} />],
  ]
  const builds: Columns<Job> = [
    ['Template', (job) => <Link href={url`/templates/${job.templateID}/builds/${job.buildID}`}>{job.name}</Link>],
    ['Status', (job) => <Badge state={job.status} />],
    ['Started', (job) => when(job.createdAt)],
  ]
  const snapshots: Columns<Snapshot> = [
    ['Name', (s) => <Link href={url`/tree?of=${s.snapshotID}&a=${s.snapshotID}`}>{s.snapshotID}</Link>],
    ['Of', (s) => <SandboxLink id={s.sandboxID} />],
    ['Labels', (s) => <Chips labels={s.metadata} />],
    ['Taken', (s) => when(s.createdAt)],
    ['', (s) => <Buttons name={s.snapshotID} reference={s.snapshotID} mayDelete />],
  ]
  return (
    <>
      <Heading title="Templates" />
      <List title="Ready" path="/v2/templates" id={(t) => t.templateID} columns={templates} empty="There is none. agentenv setup makes the first." />
      <List title="Builds" path="/builds" id={(job) => job.buildID} columns={builds} empty="Nothing has been built lately. agentenv build makes a template of a Dockerfile." />
      <List title="Snapshots" path="/snapshots" id={(s) => s.snapshotID} columns={snapshots} empty="There is none." />
    </>
  )
}

interface BuildStatus {
  status: string
  logEntries: LogEntry[]
  reason?: { message: string }
}

const [logPage, maxLog] = [1000, 5000]

export function BuildView({ template, build }: { template: string; build: string }): VNode {
  const path = url`/templates/${template}/builds/${build}`
  const log = useRef({ offset: 0, entries: [] as LogEntry[] })
  const found = usePoll(
    path,
    async (signal) => {
      for (;;) {
        const more = await get<BuildStatus>(`${path}/status?limit=${logPage}&logsOffset=${log.current.offset}`, signal)
        log.current = { offset: log.current.offset + more.logEntries.length, entries: [...log.current.entries, ...more.logEntries].slice(-maxLog) }
        if (more.logEntries.length < logPage) return { ...more, logEntries: log.current.entries }
      }
    },
    1,
  )
  return (
    <>
      <Heading title={`Build ${build}`}>
        <span class="row">
          {found.data && <Badge state={found.data.status} />}
          <ForMembers>
            <button disabled={found.data?.status !== 'building'} onClick={() => confirmDelete('the build', 'Its finished steps stay cached.', () => send('POST', `${path}/cancel`), 'Stop')}>
              Stop
            </button>
          </ForMembers>
        </span>
      </Heading>
      <Await value={found}>
        {({ logEntries, reason }) => (
          <div class="tall">
            {reason && <p class="failure">{visible(reason.message)}</p>}
            {log.current.offset > maxLog && <p class="dim">These are the last {maxLog} lines.</p>}
            {logEntries.length ? <LogLines entries={logEntries} /> : <Empty>It has logged nothing yet.</Empty>}
          </div>
        )}
      </Await>
    </>
  )
}
