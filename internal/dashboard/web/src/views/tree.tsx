import type { VNode } from 'preact'
import { useEffect } from 'preact/hooks'
import { get, url } from '../api'
import { oneLine, plural, when } from '../format'
import { Await, Badge, Empty, Heading } from '../parts'
import { usePoll } from '../poll'
import { useQuery } from '../query'
import type { Tree, TreeNode } from '../types'
import { Pair, Single } from './compare'
import { Graph, numberOf, type Scale } from './graph'

/** The range of each label that has numbers. */
function scalesOf(nodes: TreeNode[]): Map<string, Scale> {
  const scales = new Map<string, Scale>()
  for (const node of nodes) {
    for (const key of Object.keys(node.metadata ?? {})) {
      const value = numberOf(node, key)
      if (value === undefined) continue
      const known = scales.get(key)
      scales.set(key, { key, min: Math.min(value, known?.min ?? value), max: Math.max(value, known?.max ?? value) })
    }
  }
  return scales
}

function Legend({ scale }: { scale?: Scale }): VNode {
  return scale ? (
    <span class="row dim">
      {scale.min} <span class="ramp" /> {scale.max}
    </span>
  ) : (
    <span class="row">
      {['running', 'paused', 'lost', 'ended', 'snapshot'].map((state) => (
        <Badge state={state} />
      ))}
    </span>
  )
}

function Explorer({ tree, root }: { tree: Tree; root: TreeNode }): VNode {
  const [query, set] = useQuery()
  const scales = scalesOf(tree.nodes)
  // A label may be called state too.
  const chosen = query.get('colour') ?? (scales.has('reward') ? 'label:reward' : 'state')
  const scale = chosen === 'state' ? undefined : scales.get(chosen.slice('label:'.length))
  const [a, b] = ['a', 'b'].flatMap((name) => tree.nodes.filter((node) => node.id === query.get(name)))
  const picked = [a, b].flatMap((node) => node?.id ?? [])
  const pick = (id: string): void => {
    const next = picked.includes(id) ? picked.filter((other) => other !== id) : [...picked.slice(0, 1), id]
    set({ a: next[0] ?? null, b: next[1] ?? null }, true)
  }
  const roots = tree.roots.some((other) => other.id === root.id) ? tree.roots : [{ id: root.id, template: root.template, size: tree.size, latest: root.at }, ...tree.roots]
  return (
    <>
      <div class="toolbar">
        <span class="row">
          <select aria-label="Tree" value={root.id} onInput={(event) => set({ of: event.currentTarget.value, a: null, b: null })}>
            {roots.map((other) => (
              <option key={other.id} value={other.id}>
                {[other.id.slice(0, 8), other.template, plural(other.size, 'node'), when(other.latest)].filter(Boolean).join(' · ')}
              </option>
            ))}
          </select>
          <select aria-label="Colour" value={scale ? chosen : 'state'} onInput={(event) => set({ colour: event.currentTarget.value }, true)}>
            <option value="state">Colour by state</option>
            {[...scales.keys()].sort().map((key) => (
              <option value={`label:${key}`}>Colour by {oneLine(key)}</option>
            ))}
          </select>
          <Legend scale={scale} />
        </span>
        <span class="dim">{tree.size > tree.nodes.length ? `Only the ${plural(tree.nodes.length, 'node')} nearest to the root are shown.` : 'Pick two nodes to compare them.'}</span>
      </div>
      <div class="explorer">
        <Graph key={root.id} nodes={tree.nodes} scale={scale} picked={picked} pick={pick} of={query.get('of')} />
        {a && (
          <aside aria-label="Picked nodes" tabIndex={0}>
            {b ? <Pair a={a} b={b} /> : <Single node={a} />}
          </aside>
        )}
      </div>
    </>
  )
}

export function TreeView(): VNode {
  const [query, set] = useQuery()
  const of = query.get('of') ?? ''
  const tree = usePoll(of, (signal) => get<Tree>(url`/tree?of=${of}`, signal), 3)
  // Otherwise the view would jump to whichever tree has last changed.
  const latest = !of && tree.data?.nodes[0]?.id
  useEffect(() => void (latest && set({ of: latest }, true)), [latest])
  return (
    <>
      <Heading title="Tree" />
      <Await value={latest ? { reload: tree.reload } : tree}>
        {(data) =>
          data.nodes[0] ? (
            <Explorer tree={data} root={data.nodes[0]} />
          ) : (
            <Empty>{of ? 'Nothing is known of that sandbox.' : 'Nothing has been forked yet. Forks and snapshots will show here.'}</Empty>
          )
        }
      </Await>
    </>
  )
}
