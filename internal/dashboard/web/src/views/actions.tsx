// What can be done to one sandbox, or to a selection.

import type { VNode } from 'preact'
import { useLocation } from 'wouter-preact'
import { messageOf, post, send, url } from '../api'
import { ask, type Field, type Question } from '../dialog'
import { parseLabels, plural } from '../format'
import { ForMembers } from '../parts'
import type { State } from '../types'

export interface Target {
  id: string
  state: State
}

interface Action extends Pick<Question, 'text' | 'danger' | 'atOnce' | 'fields'> {
  name: string
  suits: State[]
  run: (path: string, value: (name: string) => string) => Promise<unknown>
}

const minutes: Field = { name: 'minutes', label: 'Minutes until it is killed', type: 'number', value: 60 }
const labels: Field = { name: 'labels', label: 'Labels, as KEY=VALUE between spaces', optional: true }

async function fork(path: string, value: (name: string) => string): Promise<void> {
  const request = { count: Number(value('count')), timeout: 60 * Number(value('minutes')), metadata: parseLabels(value('labels')), allowPaused: true }
  const children = await post<{ error?: { message: string } }[]>(`${path}/fork`, request)
  const failed = children.filter((child) => child.error)
  if (failed.length) throw new Error(`${failed.length} of ${children.length} did not start: ${failed[0]?.error?.message}`)
}

const actions: Action[] = [
  { name: 'Pause', suits: ['running'], atOnce: true, run: (path) => send('POST', `${path}/pause`) },
  { name: 'Resume', suits: ['paused'], fields: [minutes], run: (path, value) => send('POST', `${path}/connect`, { timeout: 60 * Number(value('minutes')) }) },
  { name: 'Fork', suits: ['running', 'paused'], fields: [{ name: 'count', label: 'Copies', type: 'number', value: 2 }, minutes, labels], run: fork },
  {
    name: 'Snapshot',
    suits: ['running', 'paused'],
    fields: [labels],
    run: (path, value) => send('POST', `${path}/snapshots`, { metadata: parseLabels(value('labels')), allowPaused: true }),
  },
  {
    name: 'Label',
    suits: ['running', 'paused', 'lost'],
    fields: [{ ...labels, optional: false }],
    run: (path, value) => send('PATCH', `${path}/metadata`, parseLabels(value('labels'))),
  },
  {
    name: 'Roll back',
    suits: ['running', 'paused', 'lost'],
    danger: true,
    text: 'Everything that has happened since is dropped.',
    fields: [{ name: 'snapshot', label: 'Snapshot, or else its own last pause or snapshot', optional: true }],
    run: (path, value) => send('POST', `${path}/rollback`, { snapshotID: value('snapshot') }),
  },
  { name: 'Kill', suits: ['running', 'paused', 'lost'], danger: true, text: 'Memory and files are deleted for good.', run: (path) => send('DELETE', path) },
]

// A browser has six connections to a server, and the views go on polling.
const atOnce = 4

function begin(action: Action, ids: string[]): void {
  const title = `${action.name} ${ids.length === 1 ? ids[0] : plural(ids.length, 'sandbox', 'sandboxes')}${action.danger ? '?' : ''}`
  // A second try is only for those that have failed.
  const left = new Set(ids)
  const run = async (value: (name: string) => string): Promise<void> => {
    const queue = [...left]
    const failures: string[] = []
    const work = async (): Promise<void> => {
      for (let id = queue.shift(); id; id = queue.shift()) {
        try {
          await action.run(url`/sandboxes/${id}`, value)
          left.delete(id)
        } catch (error) {
          failures.push(ids.length > 1 ? `${id}: ${messageOf(error)}` : messageOf(error))
        }
      }
    }
    await Promise.all(Array.from({ length: atOnce }, work))
    if (failures.length) throw new Error(failures.join('\n'))
  }
  ask({ ...action, title, action: action.name, run })
}

export function Actions({ targets }: { targets: Target[] }): VNode {
  return (
    <ForMembers>
      <span class="row">
        {actions.map((action) => {
          const ids = targets.filter((target) => action.suits.includes(target.state)).map((target) => target.id)
          return (
            <button disabled={!ids.length} onClick={() => begin(action, ids)}>
              {action.name}
            </button>
          )
        })}
      </span>
    </ForMembers>
  )
}

function askToCreate(template: string, created: (id: string) => void): void {
  ask({
    title: 'New sandbox',
    action: 'Create',
    fields: [{ name: 'template', label: 'Template, snapshot or image', value: template }, minutes, labels],
    run: async (value) => {
      const request = { templateID: value('template').trim(), timeout: 60 * Number(value('minutes')), metadata: parseLabels(value('labels')) }
      created((await post<{ sandboxID: string }>('/v2/sandboxes', request)).sandboxID)
    },
  })
}

export function CreateButton({ template, primary, children }: { template: string; primary?: boolean; children: string }): VNode {
  const navigate = useLocation()[1]
  return (
    <ForMembers>
      <button class={primary ? 'primary' : undefined} onClick={() => askToCreate(template, (id) => navigate(url`/sandboxes/${id}`))}>
        {children}
      </button>
    </ForMembers>
  )
}
