// E2B's own CLI.
import assert from 'node:assert/strict'
import { spawnSync } from 'node:child_process'
import { test } from 'node:test'
import { e2b, eventually, listAll, output } from './harness.js'

test('the sandbox commands', async () => {
  output('sandbox', 'create', '--detach', '--timeout', '600')
  const [{ sandboxId: id }] = await listAll()
  assert.match(output('sandbox', 'list'), new RegExp(id))
  assert.equal(JSON.parse(output('sandbox', 'info', id, '--format', 'json')).state, 'running')

  const piped = e2b(['sandbox', 'exec', id, 'tee note; exit 3'], 'piped in')
  assert.deepEqual([piped.status, piped.stdout], [3, 'piped in'])
  output('sandbox', 'pause', id)
  assert.match(output('sandbox', 'list', '--state', 'paused'), new RegExp(id))
  output('sandbox', 'resume', id)
  assert.equal(output('sandbox', 'exec', id, 'cat note'), 'piped in')

  // script gives it the terminal that it needs.
  const command = `${import.meta.dirname}/node_modules/.bin/e2b sandbox connect ${id}`
  const env = { ...process.env, NO_UPDATE_NOTIFIER: '1' }
  const typed = "(sleep 5; echo 'echo $((6 * 7)) >answer; exit'; sleep 5)"
  spawnSync('sh', ['-c', `${typed} | script -qc '${command}' /dev/null`], { env, timeout: 120_000 })
  assert.equal(output('sandbox', 'exec', id, 'cat answer'), '42\n')

  assert.match(output('sandbox', 'logs', id), /sandbox resumed/)
  await eventually(() => /cpuUsedPct/.test(output('sandbox', 'metrics', id, '--format', 'json')), 'there is a sample')
  assert.match(output('template', 'list'), /base/)
  output('sandbox', 'snapshot', 'create', id, '--name', 'from-the-cli')
  assert.match(output('sandbox', 'snapshot', 'list'), /from-the-cli/)
  output('sandbox', 'snapshot', 'delete', 'from-the-cli')
  output('sandbox', 'kill', id)
  assert.deepEqual(await listAll(), [])
})
