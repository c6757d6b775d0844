import type { VNode } from 'preact'
import { callAgent } from '../agent'
import { url } from '../api'
import { Await, type Columns, Table } from '../parts'
import { usePoll } from '../poll'
import type { Sandbox } from '../types'

const agentPorts = [49982, 49983]

/** It reads the kernel's tables, since a command would be recorded in the history. */
async function listening(sandbox: Sandbox, signal: AbortSignal): Promise<number[]> {
  const tables = await Promise.all(['tcp', 'tcp6'].map(async (name) => (await callAgent(sandbox, url`/files?path=${`/proc/net/${name}`}`, { signal })).text()))
  const ports = [...tables.join('').matchAll(/^\s*\d+: \w+:(\w{4}) \S+ 0A /gm)].map((row) => parseInt(row[1] ?? '', 16))
  return [...new Set(ports)].filter((port) => !agentPorts.includes(port)).sort((a, b) => a - b)
}

/** A guest's pages get a host name, and so an origin, of their own. An address has no names below it, but localhost does. */
function addressOf(id: string, port: number): string | undefined {
  const domain = /^(127\.|\[::1\])/.test(location.hostname) ? 'localhost' : location.hostname.replace(/^api\./, '')
  return /^[\d.]+$|^\[/.test(domain) ? undefined : `${location.protocol}//${port}-${id}.${domain}${location.port && `:${location.port}`}/`
}

export function Ports({ sandbox }: { sandbox: Sandbox }): VNode {
  const ports = usePoll(sandbox.sandboxID, (signal) => listening(sandbox, signal), 0)
  const link = (port: number): VNode | string => {
    const address = addressOf(sandbox.sandboxID, port)
    if (sandbox.network?.allowPublicTraffic === false) return 'The sandbox is private, and a browser cannot send its token.'
    if (!address) return 'A link needs the server to have a domain.'
    return (
      <a href={address} target="_blank" rel="noopener noreferrer">
        {address}
      </a>
    )
  }
  const columns: Columns<number> = [
    ['Port', String],
    ['Address', link],
  ]
  return (
    <>
      <p>
        <button onClick={ports.reload}>Look again</button>
      </p>
      <Await value={ports}>{(rows) => <Table rows={rows} id={String} columns={columns} empty="Nothing listens on a port." />}</Await>
    </>
  )
}
