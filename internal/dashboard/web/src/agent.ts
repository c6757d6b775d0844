// Calls of a sandbox's agent, through the proxy. They carry the sandbox's token, and never the session's.

import { request } from './api'
import type { Sandbox } from './types'

export function callAgent(sandbox: Sandbox, path: string, init: RequestInit = {}): Promise<Response> {
  return request(path, { ...init, headers: { ...init.headers, 'E2b-Sandbox-Id': sandbox.sandboxID, 'X-Access-Token': sandbox.envdAccessToken ?? '' } })
}

export async function rpc<T>(sandbox: Sandbox, procedure: string, message: unknown, signal?: AbortSignal): Promise<T> {
  const init = { method: 'POST', signal, headers: { 'Content-Type': 'application/json' }, body: JSON.stringify(message) }
  return (await callAgent(sandbox, procedure, init)).json() as Promise<T>
}

// In Connect's streams, each message follows a byte of flags and four of length.
const envelope = 5

export async function* stream<T>(sandbox: Sandbox, procedure: string, message: unknown, signal: AbortSignal): AsyncGenerator<T> {
  const text = new TextEncoder().encode(JSON.stringify(message))
  const head = new DataView(new ArrayBuffer(envelope))
  head.setUint32(1, text.length)
  const init = { method: 'POST', signal, headers: { 'Content-Type': 'application/connect+json' }, body: new Blob([head, text]) }
  const reader = (await callAgent(sandbox, procedure, init)).body?.getReader()
  let pending = new Uint8Array()
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    const joined = new Uint8Array(pending.length + chunk.value.length)
    joined.set(pending)
    joined.set(chunk.value, pending.length)
    for (pending = joined; pending.length >= envelope; ) {
      const end = envelope + new DataView(pending.buffer, pending.byteOffset).getUint32(1)
      if (pending.length < end) break
      yield JSON.parse(new TextDecoder().decode(pending.subarray(envelope, end))) as T
      pending = pending.subarray(end)
    }
  }
}
