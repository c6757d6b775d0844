import { useEffect, useState } from 'preact/hooks'

export interface Loaded<T> {
  /** The last answer, which stays after a failure. */
  data?: T
  error?: unknown
  reload: () => void
}

const changed = 'agentenv:changed'

/** Has everything that polls ask again now. */
export const refreshAll = (): void => void dispatchEvent(new Event(changed))

/** Loads whenever key changes, and then again after each pause, while the page is visible. With a pause of 0 it loads once. */
export function usePoll<T>(key: string, load: (signal: AbortSignal) => Promise<T>, pauseSeconds = 2): Loaded<T> {
  const [result, setResult] = useState<{ key: string; data?: T; error?: unknown }>({ key })
  const [round, setRound] = useState(0)
  const reload = (): void => setRound((n) => n + 1)
  useEffect(() => {
    const { signal, abort } = bound(new AbortController())
    let timer: number | undefined
    const ask = async (): Promise<void> => {
      try {
        const data = await load(signal)
        if (!signal.aborted) setResult((last) => (last.key === key && !last.error && same(last.data, data) ? last : { key, data }))
      } catch (error) {
        if (!signal.aborted) setResult((last) => ({ key, error, data: last.key === key ? last.data : undefined }))
      }
      if (pauseSeconds && !signal.aborted) timer = setTimeout(() => document.hidden || void ask(), 1000 * pauseSeconds)
    }
    void ask()
    if (pauseSeconds) {
      addEventListener(changed, reload, { signal })
      document.addEventListener('visibilitychange', () => document.hidden || reload(), { signal })
    }
    return () => {
      abort()
      clearTimeout(timer)
    }
  }, [key, round])
  return { ...(result.key === key ? result : {}), reload }
}

const bound = (controller: AbortController) => ({ signal: controller.signal, abort: (): void => controller.abort() })

// An answer that has not changed must not redraw a tree of thousands.
const same = (a: unknown, b: unknown): boolean => JSON.stringify(a) === JSON.stringify(b)
