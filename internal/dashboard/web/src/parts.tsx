// The pieces that all views share.

import { type ComponentChildren, createContext, type VNode } from 'preact'
import { useContext, useEffect } from 'preact/hooks'
import { Link } from 'wouter-preact'
import { getPage, messageOf, type Page, url } from './api'
import { oneLine } from './format'
import { type Loaded, usePoll } from './poll'
import { useQuery } from './query'
import type { Caller, Labels } from './types'

export const CallerContext = createContext<Caller>({ team: '', role: 'read-only', keyID: '', operator: false })
export const useCaller = (): Caller => useContext(CallerContext)

/** Its children are for keys that may change things. */
export function ForMembers({ children }: { children: ComponentChildren }): VNode {
  return <>{useCaller().role !== 'read-only' && children}</>
}

export function Heading({ title, children }: { title: string; children?: ComponentChildren }): VNode {
  useEffect(() => void (document.title = `${title} · agentenv`), [title])
  return (
    <header class="heading">
      <h1>{title}</h1>
      {children}
    </header>
  )
}

export function Section({ title, action, children }: { title: string; action?: ComponentChildren; children: ComponentChildren }): VNode {
  return (
    <section>
      <header class="heading">
        <h2>{title}</h2>
        {action}
      </header>
      {children}
    </section>
  )
}

export const Empty = ({ children }: { children: ComponentChildren }): VNode => <div class="empty">{children}</div>

/** Shows that something is loading or has failed, and else what children makes of it. */
export function Await<T>({ value, children }: { value: Loaded<T>; children: (data: T) => ComponentChildren }): VNode {
  return (
    <>
      {value.error !== undefined && (
        <p class="failure" role="alert">
          {oneLine(messageOf(value.error))} <button onClick={value.reload}>Try again</button>
        </p>
      )}
      {value.data !== undefined && children(value.data)}
      {value.data === undefined && value.error === undefined && (
        <p class="empty loading" role="status">
          Loading…
        </p>
      )}
    </>
  )
}

export const Badge = ({ state }: { state: string }): VNode => <span class={`badge ${state}`}>{state}</span>

export function Chips({ labels }: { labels?: Labels }): VNode {
  const all = Object.entries(labels ?? {})
  return (
    <span class="chips">
      {all.slice(0, 12).map(([key, value]) => (
        <span class="chip" title={`${key}=${value}`.slice(0, 1000)}>
          <span class="dim">{oneLine(key.slice(0, 60))}=</span>
          {oneLine(value.slice(0, 60))}
        </span>
      ))}
      {all.length > 12 && <span class="dim">and {all.length - 12} more</span>}
    </span>
  )
}

export const SandboxLink = ({ id }: { id: string }): VNode => (
  <Link class="mono" href={url`/sandboxes/${id}`}>
    {id}
  </Link>
)

export function Meter({ label, used, limit, show = String }: { label: string; used: number; limit?: number; show?: (n: number) => string }): VNode {
  return (
    <span class="meter">
      {show(used)}
      {!!limit && (
        <>
          <span class="dim">of {show(limit)}</span>
          <progress aria-label={label} value={used} max={limit} />
        </>
      )}
    </span>
  )
}

export type Columns<T> = [title: ComponentChildren, cell: (row: T) => ComponentChildren][]

export function Table<T>({ rows, id, columns, empty }: { rows: T[]; id: (row: T) => string; columns: Columns<T>; empty: ComponentChildren }): VNode {
  if (!rows.length) return <Empty>{empty}</Empty>
  return (
    <table>
      <thead>
        <tr>
          {columns.map(([title]) => (
            <th scope="col">{title || <span class="unseen">Actions</span>}</th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row) => (
          <tr key={id(row)}>
            {columns.map(([title, cell]) => (
              <td class={title ? undefined : 'actions'}>{cell(row)}</td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  )
}

/** Polls one page of a list. name is where the URL has that page's token. */
export function usePage<T>(name: string, path: string, filter = new URLSearchParams()): Loaded<Page<T>> {
  const query = new URLSearchParams(filter)
  query.set('nextToken', useQuery()[0].get(name) ?? '')
  return usePoll(`${path}?${query}`, (signal) => getPage<T>(`${path}?${query}`, signal))
}

export function Pager({ name, next }: { name: string; next: string | null }): VNode {
  const [query, set] = useQuery()
  return (
    <p class="row">
      {query.has(name) && <button onClick={() => set({ [name]: null })}>Newest</button>}
      {next && <button onClick={() => set({ [name]: next })}>Older</button>}
    </p>
  )
}

/** Text that can be longer than its box, which a keyboard must then be able to scroll. */
export const Output = ({ children }: { children: ComponentChildren }): VNode => (
  <pre class="output" tabIndex={0}>
    {children}
  </pre>
)
