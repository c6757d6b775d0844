import assert from 'node:assert/strict'
import { spawnSync } from 'node:child_process'
import { afterEach } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'
import { Sandbox } from 'e2b'

// Without these the SDK would call E2B's cloud.
for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_DOMAIN', 'AGENTENV_PREPARED']) {
  assert.ok(process.env[name], `${name} is not set: run the tests through scripts/with-server`)
}

export async function listAll(options) {
  const found = []
  for (const pages = Sandbox.list(options); pages.hasNext; ) found.push(...(await pages.nextItems()))
  return found
}

afterEach(async () => {
  for (const { sandboxId } of await listAll()) await Sandbox.kill(sandboxId)
})

export async function sh(sandbox, script, options) {
  return (await sandbox.commands.run(script, { timeoutMs: 120_000, ...options })).stdout.trim()
}

export async function eventually(probe, what) {
  for (const deadline = Date.now() + 120_000; !(await probe()); await sleep(100)) {
    assert.ok(Date.now() < deadline, `gave up waiting until ${what}`)
  }
}

export function e2b(args, input = '') {
  const env = { ...process.env, NO_UPDATE_NOTIFIER: '1', NO_COLOR: '1' }
  return spawnSync(`${import.meta.dirname}/node_modules/.bin/e2b`, args, { env, input, encoding: 'utf8' })
}

export function output(...args) {
  const { status, stdout, stderr } = e2b(args)
  assert.equal(status, 0, `e2b ${args.join(' ')}: ${stdout}${stderr}`)
  return stdout
}
