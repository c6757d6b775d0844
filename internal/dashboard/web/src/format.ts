export const MiB = 1 << 20

export function bytes(count: number): string {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB']
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1)
  const value = count / 1024 ** power
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${units[power]}`
}

export const duration = (seconds: number): string => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${Number(seconds.toPrecision(3))} s`)

const dated = new Intl.DateTimeFormat(undefined, { month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', hourCycle: 'h23' })
const timed = new Intl.DateTimeFormat(undefined, { timeStyle: 'medium', hourCycle: 'h23' })
export const when = (time?: string): string => (time ? dated.format(new Date(time)) : '–')
export const clock = (time: string | number): string => timed.format(new Date(time))

export const plural = (count: number, one: string, many = `${one}s`): string => `${count.toLocaleString()} ${count === 1 ? one : many}`

/** Drops the colours of a program's output, and shows what else would be invisible or would reorder the text. */
export const visible = (text: string): string =>
  text
    // eslint-disable-next-line no-control-regex
    .replace(/\x1b\[[0-9;]*m|\r(?=\n)/g, '')
    .replace(/[^\P{Cc}\t\n]|[\u202a-\u202e\u2066-\u2069]/gu, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, '0')}`)

/** Like visible, for what must stay on one line. */
export const oneLine = (text: string): string => visible(text).replaceAll('\n', '\\n')

/** Reads KEY=VALUE pairs between spaces. */
export function parseLabels(text: string): Record<string, string> {
  return Object.fromEntries(
    (text.match(/\S+/g) ?? []).map((pair) => {
      const at = pair.indexOf('=')
      if (at < 1) throw new Error(`A label is KEY=VALUE, unlike “${pair}”.`)
      return [pair.slice(0, at), pair.slice(at + 1)]
    }),
  )
}
