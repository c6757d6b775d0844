import type { VNode } from 'preact'
import { get, post, send, url } from '../api'
import { ask, confirmDelete, type Field } from '../dialog'
import { bytes, MiB, oneLine, when } from '../format'
import { Await, type Columns, Heading, Meter, Section, Table, useCaller } from '../parts'
import { usePoll } from '../poll'
import { useQuery } from '../query'
import type { Key, Team } from '../types'

const limits = {
  sandboxes: 'Running sandboxes',
  vcpus: 'CPUs',
  memoryMiB: 'Memory in MiB',
  storedMiB: 'Stored MiB',
  volumeMiB: 'MiB of volumes',
  builds: 'Builds at once',
  lifetimeSeconds: 'Seconds that a sandbox may run',
  requestsPerSecond: 'Requests a second',
}

function editQuota(team: Team): void {
  const fields = Object.entries(limits).map(([name, label]): Field => ({ name, label, type: 'number', optional: true, value: team.quota[name] }))
  const run = (value: (name: string) => string) => send('PUT', url`/teams/${team.name}/quota`, Object.fromEntries(fields.map(({ name }) => [name, Number(value(name))])))
  ask({ title: `The quota of ${team.name}`, text: 'An empty field is no limit.', action: 'Save', fields, run })
}

function deleteTeam({ name }: Team): void {
  const run = async (value: (name: string) => string): Promise<void> => {
    if (value('name') !== name) throw new Error('That is not its name.')
    await send('DELETE', url`/teams/${name}`)
  }
  const text = 'Its keys, sandboxes, snapshots, templates, secrets and volumes are deleted for good.'
  ask({ title: `Delete ${name}?`, text, action: 'Delete', danger: true, fields: [{ name: 'name', label: 'Type its name' }], run })
}

function newKey(team: string): void {
  const fields: Field[] = [
    { name: 'name', label: 'Name', optional: true },
    { name: 'role', label: 'Role', choices: ['member', 'read-only', 'admin'] },
  ]
  const run = async (value: (name: string) => string): Promise<VNode> => (
    <>
      <p>Copy it now. It is not shown again.</p>
      <pre class="snippet">{(await post<{ key: string }>('/api-keys', { team, name: value('name'), role: value('role') })).key}</pre>
    </>
  )
  ask({ title: `New key for ${team}`, action: 'Create', fields, run })
}

function Keys({ team }: { team: string }): VNode {
  const { keyID } = useCaller()
  const revoke = (key: Key): void =>
    confirmDelete(`the key …${key.hint}`, key.id === keyID ? 'This signs you out.' : 'It stops working at once, and its sessions end.', () => send('DELETE', url`/api-keys/${key.id}`), 'Revoke')
  const columns: Columns<Key> = [
    ['Name', (key) => oneLine(key.name ?? '–') + (key.id === keyID ? ' (this session)' : '')],
    ['Key', (key) => <code>…{key.hint}</code>],
    ['Role', (key) => key.role],
    ['Created', (key) => when(key.createdAt)],
    ['Expires', (key) => when(key.expiresAt)],
    ['', (key) => <button onClick={() => revoke(key)}>Revoke</button>],
  ]
  return (
    <Section title={`Keys of ${team}`} action={<button onClick={() => newKey(team)}>New key</button>}>
      <Await value={usePoll(team, (signal) => get<Key[]>(url`/api-keys?team=${team}`, signal), 5)}>
        {(rows) => <Table rows={rows} id={(key) => key.id} columns={columns} empty="It has none." />}
      </Await>
    </Section>
  )
}

export function TeamsView(): VNode {
  const who = useCaller()
  const [query, set] = useQuery()
  const size = (mib: number): string => bytes(mib * MiB)
  const meter = (name: keyof typeof limits, used: (team: Team) => number, show?: typeof size) => (team: Team) => (
    <Meter label={`${limits[name]} of ${team.name}`} used={used(team)} limit={team.quota[name]} show={show} />
  )
  const buttons = (team: Team): VNode => (
    <>
      <button onClick={() => set({ keys: team.name })}>Keys</button>
      <button onClick={() => editQuota(team)}>Quota</button>
      <button disabled={team.name === who.team} onClick={() => deleteTeam(team)}>
        Delete
      </button>
    </>
  )
  const columns: Columns<Team> = [
    ['Team', (team) => team.name],
    ['Running', meter('sandboxes', (team) => team.running.sandboxes)],
    ['CPUs', meter('vcpus', (team) => team.running.vcpus)],
    ['Memory', meter('memoryMiB', (team) => team.running.memoryMiB, size)],
    ['Stored', meter('storedMiB', (team) => team.storedMiB, size)],
    ['Volumes', meter('volumeMiB', (team) => team.volumeMiB, size)],
    ['', (team) => who.operator && buttons(team)],
  ]
  const newTeam = (): void => ask({ title: 'New team', action: 'Create', fields: [{ name: 'name', label: 'Name' }], run: (value) => send('POST', '/teams', { name: value('name') }) })
  return (
    <>
      <Heading title="Teams">
        {who.operator && (
          <button class="primary" onClick={newTeam}>
            New team
          </button>
        )}
      </Heading>
      <Await value={usePoll('teams', (signal) => get<Team[]>('/teams', signal), 10)}>{(rows) => <Table rows={rows} id={(team) => team.name} columns={columns} empty="There is none." />}</Await>
      {who.role === 'admin' && <Keys team={query.get('keys') ?? who.team} />}
    </>
  )
}
