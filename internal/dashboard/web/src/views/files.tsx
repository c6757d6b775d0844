import type { VNode } from 'preact'
import { callAgent, rpc } from '../agent'
import { save, send, url } from '../api'
import { ask } from '../dialog'
import { bytes, oneLine, plural, when } from '../format'
import { Await, type Columns, Empty, Table } from '../parts'
import { usePoll } from '../poll'
import { useQuery } from '../query'
import type { Sandbox } from '../types'

interface Entry {
  name: string
  path: string
  type: string
  size: string
  permissions: string
  owner: string
  modifiedTime: string
  symlinkTarget?: string
}

const [maxShown, maxDownload] = [1000, 1 << 30]
const isFolder = (entry: Entry): boolean => entry.type === 'FILE_TYPE_DIRECTORY'
const lastName = (path: string): string => path.split('/').findLast(Boolean) ?? 'root'

/** The browser holds all of a download before it saves it. */
function download(name: string, fetchIt: () => Promise<Response>): void {
  const run = async (): Promise<void> => {
    const [reader, chunks] = [(await fetchIt()).body?.getReader(), [] as BlobPart[]]
    let size = 0
    for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
      if ((size += chunk.value.length) > maxDownload) {
        await reader?.cancel()
        throw new Error(`It has more than ${bytes(maxDownload)}. Use agentenv cp for it.`)
      }
      chunks.push(chunk.value)
    }
    save(name, new Blob(chunks))
  }
  ask({ title: `Download ${oneLine(name)}`, action: 'Download', atOnce: true, run })
}

const downloadTar = (id: string, path: string): void => download(`${lastName(path)}.tar`, () => send('GET', url`/sandboxes/${id}/archive?path=${path}`))

function PathForm({ value, action, submit }: { value: string; action: string; submit: (path: string) => void }): VNode {
  return (
    <form
      class="row"
      onSubmit={(event) => {
        event.preventDefault()
        submit(String(new FormData(event.currentTarget).get('path')))
      }}
    >
      <input key={value} class="wide mono" name="path" aria-label="Path" defaultValue={value} required />
      <button>{action}</button>
    </form>
  )
}

export function StoredFiles({ id }: { id: string }): VNode {
  return (
    <Empty>
      <p>It is not running, so its folders cannot be browsed. A file or a folder can be downloaded without waking it.</p>
      <PathForm value="~" action="Download as a tar" submit={(path) => downloadTar(id, path)} />
    </Empty>
  )
}

export function Files({ sandbox }: { sandbox: Sandbox }): VNode {
  const [query, set] = useQuery()
  const listing = usePoll(
    query.get('path') ?? '~',
    async (signal) => {
      const path = query.get('path') ?? '~'
      const { entry } = await rpc<{ entry: Entry }>(sandbox, '/filesystem.Filesystem/Stat', { path }, signal)
      const { entries } = await rpc<{ entries?: Entry[] }>(sandbox, '/filesystem.Filesystem/ListDir', { path, depth: 1 }, signal)
      return { path: entry.path, entries: (entries ?? []).sort((a, b) => Number(isFolder(b)) - Number(isFolder(a))) }
    },
    0,
  )
  const folder = listing.data?.path ?? query.get('path') ?? '~'
  const open = (path: string): void => (path === folder ? listing.reload() : set({ path }))
  const upload = (files: File[]): void => {
    const taken = files.filter((file) => listing.data?.entries.some((entry) => entry.name === file.name)).map((file) => oneLine(file.name))
    const run = async (): Promise<void> => {
      for (const body of files) await callAgent(sandbox, url`/files?path=${`${folder}/${body.name}`}`, { method: 'POST', body, headers: { 'Content-Type': 'application/octet-stream' } })
      listing.reload()
    }
    ask({ title: `Upload ${plural(files.length, 'file')}`, action: 'Upload', run, atOnce: !taken.length, danger: taken.length > 0, text: taken.length > 0 && `This replaces ${taken.join(', ')}.` })
  }
  const columns: Columns<Entry> = [
    [
      'Name',
      (entry) =>
        isFolder(entry) ? (
          <button class="link mono" onClick={() => open(entry.path)}>
            {oneLine(entry.name)}/
          </button>
        ) : (
          <code>{oneLine(entry.name + (entry.symlinkTarget ? ` → ${entry.symlinkTarget}` : ''))}</code>
        ),
    ],
    ['Size', (entry) => (isFolder(entry) ? '' : bytes(Number(entry.size)))],
    ['Owner', (entry) => entry.owner],
    ['Mode', (entry) => <code>{entry.permissions}</code>],
    ['Modified', (entry) => when(entry.modifiedTime)],
    [
      '',
      (entry) => (
        <button
          aria-label={`Download ${entry.name}`}
          onClick={() => (isFolder(entry) ? downloadTar(sandbox.sandboxID, entry.path) : download(entry.name, () => callAgent(sandbox, url`/files?path=${entry.path}`)))}
        >
          Download
        </button>
      ),
    ],
  ]
  return (
    <>
      <div class="toolbar">
        <span class="row">
          <button disabled={folder === '/'} onClick={() => open(folder.replace(/\/[^/]*\/?$/, '') || '/')}>
            Up
          </button>
          <PathForm value={folder} action="Open" submit={open} />
        </span>
        <label class="button">
          Upload
          <input
            class="unseen"
            type="file"
            multiple
            onChange={({ currentTarget: input }) => {
              upload([...(input.files ?? [])])
              input.value = ''
            }}
          />
        </label>
      </div>
      <Await value={listing}>
        {({ entries }) => (
          <>
            <Table rows={entries.slice(0, maxShown)} id={(entry) => entry.name} columns={columns} empty="The folder is empty." />
            {entries.length > maxShown && <p class="dim">… and {plural(entries.length - maxShown, 'more name')}.</p>}
          </>
        )}
      </Await>
    </>
  )
}
