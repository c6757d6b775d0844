import type { VNode } from 'preact'
import { get, send, url } from '../api'
import { ask, confirmDelete, type Field } from '../dialog'
import { bytes, MiB, when } from '../format'
import { Await, type Columns, ForMembers, Heading, Meter, Pager, Table, usePage } from '../parts'
import { usePoll } from '../poll'
import type { Secret, Volume } from '../types'

const name: Field = { name: 'name', label: 'Name' }
const size: Field = { name: 'size', label: 'Size in MiB', type: 'number' }
const secretValue: Field = { name: 'value', label: 'Value, which is never shown again', type: 'password' }

function newVolume(): void {
  const run = (value: (name: string) => string) => send('POST', '/volumes', { name: value('name'), sizeMB: Number(value('size')) })
  ask({ title: 'New volume', action: 'Create', fields: [name, { ...size, optional: true }], run })
}

function VolumeButtons({ volume }: { volume: Volume }): VNode {
  const path = url`/volumes/${volume.volumeID}`
  const resize = (value: (name: string) => string) => send('PATCH', path, { sizeMB: Number(value('size')) })
  return (
    <ForMembers>
      <button onClick={() => ask({ title: `Resize ${volume.name}`, action: 'Resize', fields: [{ ...size, value: volume.sizeMB }], run: resize })}>Resize</button>
      <button onClick={() => confirmDelete(volume.name, 'Its files are deleted for good, also where it is mounted.', () => send('DELETE', path))}>Delete</button>
    </ForMembers>
  )
}

export function VolumesView(): VNode {
  const columns: Columns<Volume> = [
    ['Name', (v) => v.name + (v.node ? ` on ${v.node}` : '')],
    ['Used', (v) => (v.usedBytes === undefined ? 'Its node does not answer.' : <Meter label={`Use of ${v.name}`} used={v.usedBytes} limit={v.sizeMB * MiB} show={bytes} />)],
    ['Created', (v) => when(v.createdAt)],
    ['', (v) => <VolumeButtons volume={v} />],
  ]
  return (
    <>
      <Heading title="Volumes">
        <ForMembers>
          <button class="primary" onClick={newVolume}>
            New volume
          </button>
        </ForMembers>
      </Heading>
      <Await value={usePoll('volumes', (signal) => get<Volume[]>('/volumes', signal), 5)}>
        {(rows) => <Table rows={rows} id={(v) => v.volumeID} columns={columns} empty="There is none. A volume has files that sandboxes share, and that outlive them." />}
      </Await>
    </>
  )
}

function newSecret(): void {
  ask({ title: 'New secret', action: 'Create', fields: [name, secretValue], run: (value) => send('POST', '/secrets', { name: value('name'), value: value('value').trim() }) })
}

function SecretButtons({ secret }: { secret: Secret }): VNode {
  const path = url`/secrets/${secret.secretID}`
  const replace = (value: (name: string) => string) => send('POST', path, { value: value('value').trim() })
  return (
    <ForMembers>
      <button onClick={() => ask({ title: `Replace ${secret.name}`, text: 'The old value is not kept.', action: 'Replace', fields: [secretValue], run: replace })}>Replace</button>
      <button onClick={() => confirmDelete(secret.name, 'Requests whose rules name it will fail.', () => send('DELETE', path))}>Delete</button>
    </ForMembers>
  )
}

export function SecretsView(): VNode {
  const columns: Columns<Secret> = [
    ['Name', (s) => s.name],
    ['Placeholder', (s) => <code>{s.placeholder}</code>],
    ['Version', (s) => s.currentVersion],
    ['Updated', (s) => when(s.updatedAt)],
    ['', (s) => <SecretButtons secret={s} />],
  ]
  return (
    <>
      <Heading title="Secrets">
        <ForMembers>
          <button class="primary" onClick={newSecret}>
            New secret
          </button>
        </ForMembers>
      </Heading>
      <Await value={usePage<Secret>('page', '/secrets')}>
        {({ items, next }) => (
          <>
            <Table rows={items} id={(s) => s.secretID} columns={columns} empty="There is none. The host adds a secret to a sandbox's requests, so that it can use a key and not read it." />
            <Pager name="page" next={next} />
          </>
        )}
      </Await>
    </>
  )
}
