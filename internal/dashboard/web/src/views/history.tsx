import type { VNode } from 'preact'
import { get, url } from '../api'
import { bytes, clock, duration, oneLine, visible } from '../format'
import { Await, Empty, Output } from '../parts'
import { type Loaded, usePoll } from '../poll'
import type { HistoryEntry } from '../types'

const shown = 200

export const useHistory = (id: string): Loaded<HistoryEntry[]> => usePoll(id, (signal) => get(url`/sandboxes/${id}/commands?last=${shown}`, signal), 3)

function Outcome({ entry }: { entry: HistoryEntry }): VNode {
  if (entry.running) return <span class="badge running">running</span>
  if (entry.exitCode || entry.error) return <span class="bad">{entry.error ? oneLine(entry.error) : `exit ${entry.exitCode}`}</span>
  return <span class="dim">{entry.startedAt && entry.endedAt && duration(Math.max(0, Date.parse(entry.endedAt) - Date.parse(entry.startedAt)) / 1000)}</span>
}

function Entry({ entry, inherited }: { entry: HistoryEntry; inherited: boolean }): VNode {
  if (entry.kind === 'cut') return <li class="dim">Entries are missing: {entry.error}</li>
  const text = entry.command ?? entry.code ?? [entry.kind, ...(entry.paths ?? entry.args ?? []).map(oneLine)].join(' ')
  return (
    <li>
      <div class="entry">
        <span class="dim">{entry.startedAt && clock(entry.startedAt)}</span>
        <code title={`as ${entry.user ?? 'the interpreter'}${entry.cwd ? ` in ${entry.cwd}` : ''}`}>
          {entry.command !== undefined && <span class="dim">$ </span>}
          {visible(text)}
          {entry.cut && <span class="dim"> [cut]</span>}
        </code>
        {inherited && <span class="chip dim">inherited</span>}
        <Outcome entry={entry} />
      </div>
      {(entry.input ?? entry.output) && (
        <Output>
          {entry.input && <span class="dim">{visible(entry.input)}</span>}
          {entry.output?.map((part) =>
            part.cutBytes ? <span class="dim">{`\n… ${bytes(part.cutBytes)} left out …\n`}</span> : <span class={part.stream === 'stderr' ? 'bad' : undefined}>{visible(part.text ?? '')}</span>,
          )}
        </Output>
      )}
    </li>
  )
}

export function Entries({ id, entries }: { id: string; entries: HistoryEntry[] }): VNode {
  if (!entries.length) return <Empty>It has been asked to do nothing.</Empty>
  return (
    <ol class="history">
      {entries.length === shown && <li class="dim">These are the last {shown}. agentenv history prints them all.</li>}
      {entries.map((entry) => (
        <Entry key={`${entry.startedAt} ${entry.kind}`} entry={entry} inherited={entry.sandboxID !== id} />
      ))}
    </ol>
  )
}

export function History({ id }: { id: string }): VNode {
  return <Await value={useHistory(id)}>{(entries) => <Entries id={id} entries={entries} />}</Await>
}
