import type { VNode } from 'preact'
import { get, url } from '../api'
import { oneLine, plural, visible } from '../format'
import { Await, Empty, Output } from '../parts'
import { usePoll } from '../poll'
import { useQuery } from '../query'
import type { FileChange } from '../types'

const [maxFiles, maxLines] = [300, 400]

function Patch({ text }: { text: string }): VNode {
  const all = visible(text).trimEnd().split('\n')
  const lines = all.slice(all.findIndex((line) => line.startsWith('@@')))
  return (
    <Output>
      {lines.slice(0, maxLines).map((line) => (
        <span class={`line ${{ '+': 'added', '-': 'deleted', '@': 'dim' }[line[0] ?? ''] ?? ''}`}>{line + '\n'}</span>
      ))}
      {lines.length > maxLines && <span class="dim">… and {plural(lines.length - maxLines, 'more line')}</span>}
    </Output>
  )
}

function Change({ change }: { change: FileChange }): VNode {
  const notes = (change.what ?? []).filter((what) => what !== 'content').map((what) => (what === 'mode' ? `mode ${change.old?.mode} → ${change.new?.mode}` : what))
  return (
    <li>
      <div class="entry">
        <span class={`badge ${change.change}`}>{change.change}</span>
        <code>
          {change.change === 'renamed' && `${oneLine(change.old?.path ?? '')} → `}
          {oneLine(change.path)}
        </code>
        <span class="dim">{[...notes, change.noPatch].filter(Boolean).join(', ')}</span>
      </div>
      {change.patch?.includes('\n@@') && <Patch text={change.patch} />}
    </li>
  )
}

/** It does not poll, since reading what is paused starts a VM. */
export function Diff({ id, against = '' }: { id: string; against?: string }): VNode {
  const [query, set] = useQuery()
  const under = query.get('under') ?? '/'
  const path = url`/sandboxes/${id}/diff?patch=true&against=${against}&path=${under}`
  const diff = usePoll(path, (signal) => get<FileChange[]>(path, signal), 0)
  return (
    <>
      <form
        class="row"
        onSubmit={(event) => {
          event.preventDefault()
          const next = String(new FormData(event.currentTarget).get('under'))
          if (next === under) diff.reload()
          else set({ under: next })
        }}
      >
        <input class="wide mono" name="under" aria-label="Folder to compare" defaultValue={under} required />
        <button>Compare</button>
      </form>
      <Await value={diff}>
        {(changes) =>
          changes.length ? (
            <ol class="history">
              {changes.slice(0, maxFiles).map((change) => (
                <Change change={change} />
              ))}
              {changes.length > maxFiles && <li class="dim">… and {plural(changes.length - maxFiles, 'more file')}. Choose a folder to see them.</li>}
            </ol>
          ) : (
            <Empty>No file differs.</Empty>
          )
        }
      </Await>
    </>
  )
}
