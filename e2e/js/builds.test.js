// Template builds, through the SDK and the CLI.
import assert from 'node:assert/strict'
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { after, test } from 'node:test'
import { Sandbox, Template, waitForFile } from 'e2b'
import { output, sh } from './harness.js'

const context = mkdtempSync(`${tmpdir()}/context-`)
writeFileSync(`${context}/note.txt`, 'copied')
after(() => rmSync(context, { recursive: true }))

// Serves an image from a registry that lasts as long as the test.
async function smallImage(t, folder) {
  const script = `import sys, pathlib, images, registries
with registries.Registry(pathlib.Path(sys.argv[1])) as registry:
    print(images.Image(images.layer(("file", b"", {}))).push(registry.address, "small"), end="", flush=True)
    sys.stdin.read()`
  const e2e = `${import.meta.dirname}/..`
  const registry = spawn(`${e2e}/../.tools/venv/bin/python`, ['-c', script, folder], { cwd: e2e, stdio: ['pipe', 'pipe', 'inherit'] })
  t.after(() => registry.stdin.end())
  return String(await once(registry.stdout, 'data'))
}

test('the SDK builds a template', async () => {
  const recipe = Template({ fileContextPath: context })
    .fromTemplate('base')
    .copy('*.txt', 'notes/')
    .runCmd('echo printed; id -un >/ran', { user: 'root' })
    .setStartCmd('touch started', waitForFile('started'))
  const log = []
  await Template.build(recipe, 'from-js', { onBuildLogs: (entry) => log.push(entry.message) })
  assert.ok(log.includes('printed'))
  const sandbox = await Sandbox.create('from-js')
  assert.equal(await sh(sandbox, 'cat /ran started notes/note.txt'), 'root\ncopied')
  await sandbox.kill()
  output('template', 'delete', 'from-js', '--yes')
  assert.equal(await Template.exists('from-js'), false)
})

test('the CLI builds a Dockerfile', async (t) => {
  writeFileSync(`${context}/Dockerfile`, `FROM ${await smallImage(t, context)}\r\nCOPY note.txt /\r\nRUN cat /note.txt >/ran\r\n`)
  output('template', 'create', 'from-cli', '--path', context, '--memory-mb', '512', '--cpu-count', '2')
  const sandbox = await Sandbox.create('from-cli')
  assert.equal(await sh(sandbox, 'cat /ran'), 'copied')
  await sandbox.kill()
  output('template', 'delete', 'from-cli', '--yes')
})
