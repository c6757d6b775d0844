// The main job, through the stock JavaScript SDK.
import assert from 'node:assert/strict'
import { test } from 'node:test'
import { AuthenticationError, CommandExitError, Sandbox, SandboxNotFoundError } from 'e2b'
import { eventually, listAll, sh } from './harness.js'

const counter = 'mkfifo /tmp/add /tmp/total; n=0; while read -r i </tmp/add; do n=$((n + i)); echo $n >/tmp/total; done'
const add = (sandbox, n) => sh(sandbox, `until [ -p /tmp/total ]; do sleep 0.1; done; echo ${n} >/tmp/add; cat /tmp/total`)

test('a sandbox pauses, resumes and forks with its process and files', async () => {
  const parent = await Sandbox.create({ envs: { COLOUR: 'teal' } })
  await (await parent.commands.run(counter, { background: true, timeoutMs: 0 })).disconnect()
  await parent.files.write('note.txt', 'from the parent')
  assert.equal(await add(parent, 5), '5')

  assert.equal(await parent.pause(), true)
  assert.equal(await parent.pause(), false)
  assert.equal(await parent.isRunning(), false)
  await parent.connect()

  const children = await parent.fork({ count: 3 })
  assert.deepEqual(await Promise.all(children.map((child, i) => add(child, 10 * i))), ['5', '15', '25'])
  for (const child of children) {
    assert.equal(await sh(child, 'echo $E2B_SANDBOX_ID $COLOUR'), `${child.sandboxId} teal`)
    assert.equal(await child.files.read('note.txt'), 'from the parent')
    await child.files.write('note.txt', 'from a child')
  }
  assert.equal(await parent.files.read('note.txt'), 'from the parent')
  assert.equal(await Sandbox.kill(parent.sandboxId), true)
  assert.equal(await Sandbox.kill(parent.sandboxId), false)
})

test('a snapshot starts new sandboxes and can be deleted', async () => {
  const source = await Sandbox.create()
  await sh(source, 'echo kept >/dev/shm/memory')
  const { snapshotId } = await source.createSnapshot()
  await source.kill()
  const copy = await Sandbox.create(snapshotId)
  assert.equal(await copy.files.read('/dev/shm/memory'), 'kept\n')
  await copy.kill()
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), false)
})

test('lists filter and page', async () => {
  const metadata = { 'k y': 'a&b=c' }
  const ids = []
  for (const options of [{ metadata }, {}, { metadata }]) ids.unshift((await Sandbox.create(options)).sandboxId)
  await Sandbox.pause(ids[0])
  const listed = async (query) => (await listAll({ query, limit: 1 })).map((s) => s.sandboxId)
  assert.deepEqual(await listed({}), ids)
  assert.deepEqual(await listed({ metadata }), [ids[0], ids[2]])
  assert.deepEqual(await listed({ metadata, state: ['running'] }), [ids[2]])
})

test("failures arrive as the SDK's own errors", async () => {
  await assert.rejects(Sandbox.create({ apiKey: 'e2b_00' }), AuthenticationError)
  await assert.rejects(Sandbox.create('nope'), /does not exist/)
  const sandbox = await Sandbox.create()
  await assert.rejects(sh(sandbox, 'exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)

  const waiting = await sandbox.commands.run('sleep 1000', { background: true, timeoutMs: 0 })
  await sandbox.setTimeout(1000)
  await assert.rejects(waiting.wait(), /killed|not found|end of life|timeout/i)
  await eventually(async () => !(await sandbox.isRunning()), 'the deadline kills it')
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), SandboxNotFoundError)
})
