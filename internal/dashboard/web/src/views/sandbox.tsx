import type { VNode } from 'preact'
import { Link } from 'wouter-preact'
import { get, hasStatus, url } from '../api'
import { bytes, clock, MiB, oneLine, when } from '../format'
import { Await, Badge, Chips, Empty, Heading, Output, SandboxLink, useCaller } from '../parts'
import { usePoll } from '../poll'
import type { LogEntry, Sandbox } from '../types'
import { Actions } from './actions'
import { Charts } from './charts'
import { Diff } from './diff'
import { Files, StoredFiles } from './files'
import { History } from './history'
import { Ports } from './ports'
import { Terminal } from './terminal'

/** A sandbox that is lost or has ended is a 404 to E2B's route. */
async function find(id: string, signal: AbortSignal): Promise<Sandbox> {
  try {
    return await get<Sandbox>(url`/sandboxes/${id}`, signal)
  } catch (error) {
    if (!hasStatus(error, 404)) throw error
    const [lost] = await get<Sandbox[]>(url`/v2/sandboxes?state=lost&idPrefix=${id}`, signal)
    return lost?.sandboxID === id ? lost : { ...(await get<Sandbox>(url`/sandboxes/${id}/ending`, signal)), state: 'ended' }
  }
}

export const LogLines = ({ entries }: { entries: LogEntry[] }): VNode => (
  <Output>
    {entries.map((entry) => (
      <>
        <span class="dim">{clock(entry.timestamp)}</span> {oneLine(entry.message) + '\n'}
      </>
    ))}
  </Output>
)

function Logs({ id }: { id: string }): VNode {
  const logs = usePoll(id, (signal) => get<{ logEntries: LogEntry[] }>(url`/sandboxes/${id}/logs?limit=5000`, signal), 3)
  return (
    <div class="tall">
      <Await value={logs}>{({ logEntries }) => (logEntries.length ? <LogLines entries={logEntries} /> : <Empty>The log is empty.</Empty>)}</Await>
    </div>
  )
}

const tabs = ['History', 'Changes', 'Terminal', 'Files', 'Charts', 'Ports', 'Logs']

/** Only a running sandbox's agent is ever called, since a call could wake a paused one. */
function Tab({ tab, sandbox }: { tab: string; sandbox: Sandbox }): VNode {
  const id = sandbox.sandboxID
  const readOnly = useCaller().role === 'read-only'
  if (tab === 'history') return <History id={id} />
  if (tab === 'logs') return <Logs id={id} />
  if (!tabs.some((name) => name.toLowerCase() === tab)) return <Empty>There is no such page.</Empty>
  if (sandbox.state === 'ended') return <Empty>It has ended. Only its history and its log are kept.</Empty>
  if (readOnly && tab !== 'charts') return <Empty>A read-only key cannot look inside a sandbox.</Empty>
  if (tab === 'changes') return <Diff id={id} />
  if (sandbox.state !== 'running') return tab === 'files' ? <StoredFiles id={id} /> : <Empty>This needs the sandbox to be running, and it is {sandbox.state}.</Empty>
  if (tab === 'terminal') return <Terminal sandbox={sandbox} />
  if (tab === 'files') return <Files sandbox={sandbox} />
  return tab === 'ports' ? <Ports sandbox={sandbox} /> : <Charts id={id} />
}

function Facts({ sandbox: s }: { sandbox: Sandbox }): VNode {
  const facts = {
    State: <Badge state={s.state} />,
    Template: s.alias ?? s.templateID,
    Size: s.memoryMB && `${s.cpuCount} CPU · ${bytes(s.memoryMB * MiB)}`,
    Started: when(s.startedAt),
    Ends: s.state === 'running' && when(s.endAt),
    Ended: s.endedAt && when(s.endedAt),
    Reason: s.reason && oneLine(s.reason),
    Node: s.node,
    'Forked from': s.parentID && <SandboxLink id={s.parentID} />,
    Labels: s.metadata && <Chips labels={s.metadata} />,
  }
  return (
    <dl class="facts">
      {Object.entries(facts).map(
        ([name, value]) =>
          !!value && (
            <div>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  )
}

export function SandboxView({ id, tab }: { id: string; tab: string }): VNode {
  const found = usePoll(id, (signal) => find(id, signal))
  return (
    <>
      <Heading title={id}>
        <span class="row">
          <Link href={url`/tree?of=${id}&a=${id}`}>Show in the tree</Link>
          <Actions targets={found.data ? [{ id, state: found.data.state }] : []} />
        </span>
      </Heading>
      <Await value={found}>
        {(sandbox) => (
          <>
            <Facts sandbox={sandbox} />
            <nav class="tabs" aria-label="Parts of the sandbox">
              {tabs.map((name) => (
                <Link href={url`/sandboxes/${id}/${name.toLowerCase()}`} aria-current={name.toLowerCase() === tab ? 'page' : undefined}>
                  {name}
                </Link>
              ))}
            </nav>
            <Tab tab={tab} sandbox={sandbox} />
          </>
        )}
      </Await>
    </>
  )
}
