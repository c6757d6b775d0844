// The rest of a sandbox's surface, through the newest JavaScript SDK and one old enough to use the v1 routes.
import assert from 'node:assert/strict'
import { get } from 'node:http'
import { test } from 'node:test'
import * as newest from 'e2b'
import * as old from 'e2b-v1'
import { eventually, sh } from './harness.js'

// fetch does not let its caller set Host.
const statusOf = (host, headers) =>
  new Promise((resolve, reject) => {
    get(process.env.E2B_SANDBOX_URL, { headers: { host, ...headers } }, (r) => resolve(r.resume().statusCode)).on('error', reject)
  })

for (const [name, { Sandbox, Template }] of Object.entries({ newest, old })) {
  test(`${name}: commands, terminals, files and watches`, async () => {
    const sandbox = await Sandbox.create()
    const cat = await sandbox.commands.run('cat', { background: true, stdin: true })
    await sandbox.commands.sendStdin(cat.pid, 'typed')
    await sandbox.commands.closeStdin(cat.pid)
    assert.equal((await cat.wait()).stdout, 'typed')

    let screen = ''
    const terminal = await sandbox.pty.create({ cols: 99, rows: 20, onData: (data) => (screen += Buffer.from(data)) })
    await sandbox.pty.sendInput(terminal.pid, Buffer.from('echo width $(tput cols); exit\n'))
    await terminal.wait()
    assert.match(screen, /width 99/)

    const events = []
    await sandbox.files.makeDir('watched/inner')
    const watch = await sandbox.files.watchDir('watched', (event) => events.push(event), { recursive: true, includeEntry: true })
    await sandbox.files.write('watched/inner/a.txt', 'text', { gzip: true, metadata: { origin: name } })
    await eventually(() => events.some((e) => e.type === 'write' && e.name === 'inner/a.txt' && e.entry), 'the write is seen')
    await watch.stop()
    assert.deepEqual((await sandbox.files.getInfo('watched/inner/a.txt')).metadata, { origin: name })
    assert.equal(await (await fetch(await sandbox.downloadUrl('watched/inner/a.txt'))).text(), 'text')
  })

  test(`${name}: pauses, ports, forks and lists`, async () => {
    const lifecycle = { onTimeout: 'pause', autoResume: true }
    const sandbox = await Sandbox.create({ lifecycle, network: { allowPublicTraffic: false } })
    const proof = { 'e2b-traffic-access-token': sandbox.trafficAccessToken }
    await (await sandbox.commands.run('python3 -m http.server -b 127.0.0.1', { background: true, timeoutMs: 0 })).disconnect()
    await eventually(async () => (await statusOf(sandbox.getHost(8000), proof)) === 200, 'the server answers')
    await eventually(async () => (await sandbox.getMetrics()).length > 0, 'there is a sample')

    await sandbox.pause()
    assert.equal(await statusOf(sandbox.getHost(8000)), 403)
    assert.equal(await statusOf(sandbox.getHost(8000), proof), 200)
    const [child] = await sandbox.fork()
    assert.equal((await child.commands.list()).length, 1)

    await sandbox.files.write('kept', 'on disk')
    await sandbox.pause({ keepMemory: false })
    const fresh = await Sandbox.connect(sandbox.sandboxId)
    assert.deepEqual([await sh(fresh, 'cat kept'), await fresh.commands.list()], ['on disk', []])
    assert.equal(await Template.exists('base'), true)
  })
}

test('a repeated create gives the same sandbox', async () => {
  const [first, second] = [await newest.Sandbox.create({ idempotencyKey: 'js' }), await newest.Sandbox.create({ idempotencyKey: 'js' })]
  assert.equal(first.sandboxId, second.sandboxId)
})

test('names in an upload of several files arrive as they were given', async () => {
  const sandbox = await newest.Sandbox.create()
  const names = ['say "hi"', 'a\\\\b\\(c\\', 'two\nlines', 'tab\there', '50%25 + q?x#y', 'é 漢']
  await sandbox.files.write(names.map((name) => ({ path: `odd/${name}`, data: name })))
  assert.deepEqual((await sandbox.files.list('odd')).map((entry) => entry.name).sort(), names.toSorted())
  for (const name of names) assert.equal(await sandbox.files.read(`odd/${name}`), name)
})
