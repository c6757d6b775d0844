import { FitAddon } from '@xterm/addon-fit'
import { Terminal as Screen } from '@xterm/xterm'
import '@xterm/xterm/css/xterm.css'
import type { VNode } from 'preact'
import { useEffect, useRef, useState } from 'preact/hooks'
import { rpc, stream } from '../agent'
import { messageOf } from '../api'
import { oneLine } from '../format'
import type { Sandbox } from '../types'

// xterm.js adds style elements, and has no option for the nonce that the page's policy demands of them.
const create = document.createElement.bind(document)
document.createElement = ((name: string, options?: ElementCreationOptions) => {
  const element = create(name, options)
  if (name === 'style') element.nonce = document.scripts[0]?.nonce
  return element
}) as typeof document.createElement

interface Message {
  event?: { start?: { pid: number }; data?: { pty?: string }; end?: object }
  error?: { message: string }
}

const toBase64 = (text: string): string => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(''))
const fromBase64 = (text: string): Uint8Array => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))

/** Runs a login shell on the screen, and returns why it has ended. The signal kills it. */
async function attach(sandbox: Sandbox, screen: Screen, signal: AbortSignal): Promise<string> {
  const size = () => ({ size: { cols: screen.cols, rows: screen.rows } })
  const shell = { cmd: '/bin/sh', args: ['-c', 'if [ -x /bin/bash ]; then exec /bin/bash -il; else exec /bin/sh -il; fi'], envs: { TERM: 'xterm-256color' } }
  // Each call waits for the one before, or keys could arrive out of order. What is typed meanwhile goes into the next.
  let [calls, typed] = [Promise.resolve<unknown>(undefined), '']
  for await (const { event, error } of stream<Message>(sandbox, '/process.Process/Start', { process: shell, pty: size() }, signal)) {
    if (error) return oneLine(error.message)
    if (event?.end) return 'The shell has ended.'
    if (event?.data?.pty) await new Promise<void>((written) => screen.write(fromBase64(event.data?.pty ?? ''), written))
    if (!event?.start) continue
    const process = event.start
    const call = (procedure: string, message: () => object): void => {
      calls = calls.then(() => rpc(sandbox, `/process.Process/${procedure}`, { process, ...message() }, signal)).catch(() => undefined) // the stream reports a broken link
    }
    const takeTyped = (): object => {
      const input = { pty: toBase64(typed) }
      typed = ''
      return { input }
    }
    screen.onData((keys) => {
      if (!typed) call('SendInput', takeTyped)
      typed += keys
    })
    screen.onResize(() => call('Update', () => ({ pty: size() })))
    signal.onabort = () => void rpc(sandbox, '/process.Process/SendSignal', { process, signal: 'SIGNAL_SIGKILL' }).catch(() => undefined) // it may have ended
  }
  return 'The connection has ended.'
}

function Session({ sandbox, ended }: { sandbox: Sandbox; ended: (why: string) => void }): VNode {
  const box = useRef<HTMLDivElement>(null)
  useEffect(() => {
    const element = box.current as HTMLElement
    const [screen, fit, stop] = [new Screen({ fontSize: 13, fontFamily: getComputedStyle(element).fontFamily, theme: { background: '#0f1115' } }), new FitAddon(), new AbortController()]
    screen.loadAddon(fit)
    screen.open(element)
    fit.fit()
    screen.focus()
    screen.attachCustomKeyEventHandler((event) => !(event.key === 'Tab' && event.shiftKey))
    const resizing = new ResizeObserver(() => fit.fit())
    resizing.observe(element)
    void attach(sandbox, screen, stop.signal)
      .catch(messageOf)
      .then((why) => {
        // A pause ends the stream too, and the kill must not wake the sandbox.
        stop.signal.onabort = null
        if (!stop.signal.aborted) ended(why)
      })
    return () => {
      stop.abort()
      resizing.disconnect()
      screen.dispose()
    }
  }, [])
  return (
    <div class="terminal-frame">
      <div class="mono" ref={box} />
    </div>
  )
}

/** A shell starts only when asked for, since it becomes a part of the sandbox's history. */
export function Terminal({ sandbox }: { sandbox: Sandbox }): VNode {
  const [session, setSession] = useState({ number: 0, over: 'A shell is recorded in the history, like any command.' })
  return (
    <>
      <p class="row">
        {session.over && <button onClick={() => setSession({ number: session.number + 1, over: '' })}>Open a shell</button>}
        <span class="dim" role="status">
          {session.over || 'Shift+Tab leaves the terminal. The shell ends when you leave this view.'}
        </span>
      </p>
      {session.number > 0 && <Session key={session.number} sandbox={sandbox} ended={(over) => setSession((last) => ({ ...last, over }))} />}
    </>
  )
}
