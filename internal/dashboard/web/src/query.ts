import { useLocation, useSearch } from 'wouter-preact'

export type SetQuery = (changes: Record<string, string | null>, replace?: boolean) => void

/** The state of a view is in its URL. An empty value removes its name. */
export function useQuery(): [URLSearchParams, SetQuery] {
  const [path, navigate] = useLocation()
  useSearch() // this redraws; what it returns is decoded once too often
  const set: SetQuery = (changes, replace = false) => {
    const next = new URLSearchParams(location.search)
    for (const [name, value] of Object.entries(changes)) {
      if (value) next.set(name, value)
      else next.delete(name)
    }
    navigate(next.size ? `${path}?${next}` : path, { replace })
  }
  return [new URLSearchParams(location.search), set]
}
