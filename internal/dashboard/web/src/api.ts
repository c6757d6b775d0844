// Calls of the public API, with the session's token in place of a key.

const stored = 'agentenv.session'

export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message)
  }
}

export const hasStatus = (error: unknown, status: number): boolean => error instanceof Refusal && error.status === status
export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error))

export const token = (): string | null => localStorage.getItem(stored)

// The browser tells only the other tabs of a change.
function setToken(value: string | null): void {
  if (value) localStorage.setItem(stored, value)
  else localStorage.removeItem(stored)
  dispatchEvent(new Event('storage'))
}

export async function request(path: string, init: RequestInit): Promise<Response> {
  let response: Response
  try {
    response = await fetch(path, { cache: 'no-store', redirect: 'error', credentials: 'omit', ...init })
  } catch {
    throw new Refusal(0, 'The server does not answer.')
  }
  if (response.ok) return response
  const refusal = (await response.json().catch(() => ({}))) as { message?: unknown }
  throw new Refusal(response.status, String(refusal.message ?? `The server answered ${response.status}.`))
}

export async function send(method: string, path: string, body?: unknown, signal?: AbortSignal): Promise<Response> {
  const used = token() ?? ''
  try {
    return await request(path, { method, signal, headers: { 'X-API-Key': used }, body: body === undefined ? null : JSON.stringify(body) })
  } catch (error) {
    if (hasStatus(error, 401) && token() === used) setToken(null)
    throw error
  }
}

const json = async <T>(response: Promise<Response>): Promise<T> => (await response).json() as Promise<T>
export const get = <T>(path: string, signal?: AbortSignal): Promise<T> => json(send('GET', path, undefined, signal))
export const post = <T>(path: string, body: unknown): Promise<T> => json(send('POST', path, body))

export interface Page<T> {
  items: T[]
  next: string | null
}

export async function getPage<T>(path: string, signal?: AbortSignal): Promise<Page<T>> {
  const response = await send('GET', path, undefined, signal)
  return { items: (await response.json()) as T[], next: response.headers.get('X-Next-Token') }
}

/** A tag for paths, which escapes what is put into them. */
export const url = (parts: TemplateStringsArray, ...values: (string | number)[]): string => String.raw({ raw: parts }, ...values.map(encodeURIComponent))

const postAs = <T>(path: string, credential: string): Promise<T> => json(request(path, { method: 'POST', headers: { 'X-API-Key': credential } }))

export async function redeem(code: string): Promise<void> {
  setToken((await postAs<{ token: string }>('/session', code)).token)
}

/** The key is traded for a session, and is not kept. */
export async function signInWithKey(key: string): Promise<void> {
  await redeem((await postAs<{ code: string }>('/sign-in-codes', key)).code)
}

export async function signOut(): Promise<void> {
  await send('DELETE', '/session')
  setToken(null)
}

export function save(name: string, content: Blob): void {
  const link = document.createElement('a')
  // With its own type, a guest's file could be opened as a page of this origin.
  link.href = URL.createObjectURL(content.slice(0, content.size, 'application/octet-stream'))
  link.download = name
  link.click()
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000)
}
