// The code interpreter's SDK. make test-interpreter runs this.
import assert from 'node:assert/strict'
import { test } from 'node:test'
import { Sandbox } from '@e2b/code-interpreter'
import './harness.js'

const patient = { timeoutMs: 120_000 }

test('plots, tables, and state across a pause and forks', async () => {
  const sandbox = await Sandbox.create({ timeoutMs: 3_600_000, envs: { WORD: 'seen' } })
  const plot = await sandbox.runCode('import matplotlib.pyplot as plt; plt.plot([1, 4]); plt.show()', patient)
  assert.equal(Buffer.from(plot.results[0].png, 'base64').toString('latin1', 1, 4), 'PNG')
  assert.deepEqual(plot.results[0].chart.elements[0].points, [[0, 1], [1, 4]])
  assert.match((await sandbox.runCode('import pandas; x = 41; pandas.DataFrame({"a": [1]})', patient)).results[0].html, /<table/)
  assert.equal((await sandbox.runCode('process.env.WORD', { language: 'javascript', ...patient })).text, "'seen'")
  await sandbox.pause()
  await sandbox.connect()
  const children = await sandbox.fork({ count: 2 })
  const sums = await Promise.all(children.map(async (child, n) => (await child.runCode(`x += ${n + 1}; x`, patient)).text))
  assert.deepEqual(sums, ['42', '43'])
})
