// The drawing of a tree, which can be panned, zoomed, folded, and walked with the arrow keys.

import { hierarchy, type HierarchyPointNode, tree } from 'd3-hierarchy'
import { select } from 'd3-selection'
import { zoom, zoomIdentity, zoomTransform } from 'd3-zoom'
import type { VNode } from 'preact'
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks'
import { oneLine } from '../format'
import type { TreeNode } from '../types'

type Placed = HierarchyPointNode<TreeNode>

const [width, height, columnStep, rowStep, margin] = [132, 22, 184, 28, 24]

export interface Scale {
  key: string
  min: number
  max: number
}

export function numberOf(node: TreeNode, key: string): number | undefined {
  const text = node.metadata?.[key]
  return typeof text === 'string' && text.trim() && Number.isFinite(Number(text)) ? Number(text) : undefined
}

function colourOf(node: TreeNode, scale?: Scale): string {
  if (!scale) return `var(--${node.state})`
  const value = numberOf(node, scale.key)
  if (value === undefined) return 'var(--border-strong)'
  return `color-mix(in oklab, var(--high) ${scale.max > scale.min ? (100 * (value - scale.min)) / (scale.max - scale.min) : 100}%, var(--low))`
}

// d3 lays a tree out downwards, and this one grows to the right. So its x is our vertical.
const edge = (from: Placed, to: Placed): string => {
  const [start, bend] = [from.y + width + 9, from.y + (width + columnStep) / 2 + 4]
  return `M${start},${from.x}C${bend},${from.x} ${bend},${to.x} ${to.y},${to.x}`
}

interface Props {
  nodes: TreeNode[]
  scale?: Scale
  picked: string[]
  pick: (id: string) => void
  /** The node to start at. */
  of: string | null
}

export function Graph({ nodes, scale, picked, pick, of }: Props): VNode {
  const [folded, setFolded] = useState<string[]>([])
  const [focused, setFocused] = useState(of)
  const svg = useRef<SVGSVGElement>(null)
  const children = useMemo(() => Map.groupBy(nodes, (node) => node.parentID), [nodes])
  const placed = useMemo(() => {
    const root = hierarchy(nodes[0] as TreeNode, (node) => (folded.includes(node.id) ? [] : children.get(node.id)))
    const inOrder: Placed[] = []
    tree<TreeNode>()
      .nodeSize([rowStep, columnStep])
      .separation((a, b) => (a.parent === b.parent ? 1 : 1.4))(root)
      .eachBefore((node) => inOrder.push(node))
    return inOrder
  }, [children, folded])
  const current = placed.find((node) => node.data.id === focused) ?? (placed[0] as Placed)

  // It moves the drawing itself, since redrawing thousands of nodes for each step of a drag would stutter.
  const [zooming] = useState(() =>
    zoom<SVGSVGElement, unknown>()
      .scaleExtent([0.02, 2])
      .clickDistance(4)
      .on('zoom', (event: { transform: object }) => svg.current?.firstElementChild?.setAttribute('transform', String(event.transform))),
  )
  const view = () => select(svg.current as SVGSVGElement)
  const fit = (smallest: number): void => {
    const box = (svg.current as SVGSVGElement).getBoundingClientRect()
    const [top, bottom] = [Math.min(...placed.map((node) => node.x)), Math.max(...placed.map((node) => node.x))]
    const right = Math.max(...placed.map((node) => node.y)) + width
    const k = Math.min(1, (box.width - 2 * margin) / right, (box.height - 2 * margin) / (bottom - top + height))
    if (k >= smallest) view().call(zooming.transform, zoomIdentity.translate(margin, box.height / 2 - (k * (top + bottom)) / 2).scale(k))
    else view().call(zooming.transform, zoomIdentity.translate(current.parent ? box.width / 2 - current.y : margin, box.height / 2 - current.x))
  }
  useLayoutEffect(() => void view().call(zooming).on('dblclick.zoom', null), [])
  // Too large a tree starts at a size that can be read. The panel for the picked nodes takes room from it.
  const [touched, setTouched] = useState(false)
  useEffect(() => void (touched || fit(0.6)), [picked.length > 0, nodes.length])

  const fold = (id: string): void => setFolded(folded.includes(id) ? folded.filter((other) => other !== id) : [...folded, id])
  const focus = (node?: Placed | null): void => {
    if (!node || !svg.current) return
    setFocused(node.data.id)
    const [x, y] = zoomTransform(svg.current).apply([node.y, node.x])
    const box = svg.current.getBoundingClientRect()
    if (x < 0 || y < height || x > box.width - width || y > box.height - height) view().call(zooming.translateTo, node.y, node.x)
  }
  const onKey = (event: KeyboardEvent): void => {
    const [id, at] = [current.data.id, placed.indexOf(current)]
    const act = {
      ArrowDown: () => focus(placed[at + 1]),
      ArrowUp: () => focus(placed[at - 1]),
      ArrowRight: () => (folded.includes(id) ? fold(id) : focus(current.children?.[0])),
      ArrowLeft: () => (current.children ? fold(id) : focus(current.parent)),
      Home: () => focus(placed[0]),
      End: () => focus(placed.at(-1)),
      Enter: () => pick(id),
      ' ': () => pick(id),
    }[event.key]
    if (act) event.preventDefault()
    act?.()
  }

  const draw = (node: Placed): VNode => {
    const { id, state } = node.data
    const [below, value] = [children.get(id)?.length, scale && numberOf(node.data, scale.key)]
    const note = value === undefined ? state : String(Number(value.toPrecision(4)))
    return (
      <g
        key={id}
        id={`node-${id}`}
        role="treeitem"
        aria-level={node.depth + 1}
        aria-selected={picked.includes(id)}
        aria-expanded={below ? !folded.includes(id) : undefined}
        class={`node ${state}${node === current ? ' current' : ''}`}
        style={{ '--colour': colourOf(node.data, scale) }}
        transform={`translate(${node.y},${node.x})`}
      >
        <title>{[`${id}, ${state}`, ...Object.entries(node.data.metadata ?? {}).map((pair) => oneLine(pair.join('=')))].join('\n')}</title>
        <g
          onClick={() => {
            setFocused(id)
            pick(id)
          }}
        >
          <rect y={-height / 2} width={width} height={height} rx={state === 'snapshot' ? height / 2 : 4} />
          <text class="mono" x={9}>
            {id.replace(/^.*\//, '').slice(0, 8)}
          </text>
          <text class="note" x={width - 12}>
            {note}
          </text>
        </g>
        {below && (
          <g class="fold" transform={`translate(${width + 2},0)`} onClick={() => fold(id)}>
            <circle r={7} />
            <path d={folded.includes(id) ? 'M-3.5,0h7M0,-3.5v7' : 'M-3.5,0h7'} />
            {folded.includes(id) && <text x={12}>{below}</text>}
          </g>
        )}
      </g>
    )
  }
  return (
    <div class="graph" onWheelCapture={() => setTouched(true)} onPointerMove={(event) => event.buttons && setTouched(true)}>
      <svg ref={svg} role="tree" aria-label="Forks and snapshots" aria-multiselectable aria-activedescendant={`node-${current.data.id}`} tabindex={0} onKeyDown={onKey}>
        <g>
          <path class="edges" d={placed.map((node) => (node.parent ? edge(node.parent, node) : '')).join('')} />
          {placed.map(draw)}
        </g>
      </svg>
      <div class="row zoom">
        <button aria-label="Zoom out" onClick={() => view().call(zooming.scaleBy, 1 / 1.4)}>
          −
        </button>
        <button aria-label="Zoom in" onClick={() => view().call(zooming.scaleBy, 1.4)}>
          +
        </button>
        <button onClick={() => fit(0)}>Fit</button>
      </div>
    </div>
  )
}
