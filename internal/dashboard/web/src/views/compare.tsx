// What is shown beside the tree for the one or two nodes that are picked.

import type { VNode } from 'preact'
import { plural, when } from '../format'
import { Await, Badge, Chips, Empty, SandboxLink, Section } from '../parts'
import type { HistoryEntry, TreeNode } from '../types'
import { Actions, CreateButton } from './actions'
import { Diff } from './diff'
import { Entries, History, useHistory } from './history'

function Summary({ node }: { node: TreeNode }): VNode {
  return (
    <p class="row">
      {node.state === 'snapshot' ? <code>{node.id}</code> : <SandboxLink id={node.id} />}
      <Badge state={node.state} />
      <Chips labels={node.metadata} />
    </p>
  )
}

export function Single({ node }: { node: TreeNode }): VNode {
  return (
    <>
      <Summary node={node} />
      {node.state === 'snapshot' ? (
        <p class="row">
          <span class="dim">Taken {when(node.at)}</span>
          <CreateButton template={node.id}>Start a sandbox</CreateButton>
        </p>
      ) : (
        <>
          <Actions targets={[node]} />
          <Section title="History" action={<span class="dim">Pick a second node to compare the two.</span>}>
            <History id={node.id} />
          </Section>
        </>
      )}
    </>
  )
}

function Histories({ a, b }: { a: TreeNode; b: TreeNode }): VNode {
  const sides = [
    { node: a, history: useHistory(a.id) },
    { node: b, history: useHistory(b.id) },
  ]
  const key = (entry: HistoryEntry): string => `${entry.sandboxID} ${entry.startedAt}`
  const ofFirst = new Set(sides[0]?.history.data?.map(key))
  const shared = new Set(sides[1]?.history.data?.map(key).filter((entry) => ofFirst.has(entry)))
  return (
    <Section title="Histories" action={<span class="dim">after {plural(shared.size, 'entry', 'entries')} in common</span>}>
      <div class="halves">
        {sides.map(({ node, history }) => (
          <div>
            <Await value={history}>{(entries) => <Entries id={node.id} entries={entries.filter((entry) => !shared.has(key(entry)))} />}</Await>
          </div>
        ))}
      </div>
    </Section>
  )
}

function Files({ a, b }: { a: TreeNode; b: TreeNode }): VNode {
  const [from, to] = b.state === 'snapshot' ? [b, a] : [a, b]
  if (from.state === 'ended' || to.state === 'ended') return <Empty>The files of a sandbox that has ended are gone.</Empty>
  if (to.state === 'snapshot') return <Empty>Two snapshots cannot be compared. Start a sandbox from one of them.</Empty>
  return (
    <>
      <p class="dim">
        From <code>{from.id}</code> to <code>{to.id}</code>
      </p>
      <Diff id={to.id} against={from.id} />
    </>
  )
}

export function Pair({ a, b }: { a: TreeNode; b: TreeNode }): VNode {
  const sandboxes = [a, b].filter((node) => node.state !== 'snapshot')
  return (
    <>
      <div class="halves">
        <Summary node={a} />
        <Summary node={b} />
      </div>
      {sandboxes.length === 2 ? (
        <Histories a={a} b={b} />
      ) : (
        sandboxes.map((node) => (
          <Section title="History">
            <History id={node.id} />
          </Section>
        ))
      )}
      <Section title="Files">
        <Files a={a} b={b} />
      </Section>
    </>
  )
}
