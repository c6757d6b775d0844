// The parts of docs/openapi.yaml that the pages use.

export type Labels = Record<string, string>
export type State = 'running' | 'paused' | 'lost' | 'ended' | 'snapshot'

export interface Caller {
  team: string
  role: 'admin' | 'member' | 'read-only'
  keyID: string
  operator: boolean
}

export interface Sandbox {
  sandboxID: string
  templateID: string
  state: State
  startedAt: string
  alias?: string
  parentID?: string
  metadata?: Labels
  cpuCount?: number
  memoryMB?: number
  endAt?: string
  endedAt?: string
  savedAt?: string
  reason?: string
  node?: string
  envdAccessToken?: string
  network?: { allowPublicTraffic?: boolean }
}

export interface TreeNode {
  id: string
  state: State
  parentID?: string
  template?: string
  metadata?: Labels
  at?: string
}

export interface Tree {
  nodes: TreeNode[]
  size: number
  roots: { id: string; template?: string; size: number; latest?: string }[]
}

export interface HistoryEntry {
  kind: string
  sandboxID: string
  command?: string
  code?: string
  args?: string[]
  paths?: string[]
  user?: string
  cwd?: string
  startedAt?: string
  endedAt?: string
  running?: boolean
  exitCode?: number
  error?: string
  input?: string
  output?: { stream?: string; text?: string; cutBytes?: number }[]
  cut?: boolean
}

export interface FileChange {
  change: 'added' | 'deleted' | 'changed' | 'renamed'
  path: string
  what?: string[]
  old?: { path: string; mode: string }
  new?: { path: string; mode: string }
  patch?: string
  noPatch?: string
}

export interface Sample {
  timestampUnix: number
  cpuUsedPct: number
  memUsed: number
  memTotal: number
}

export interface LogEntry {
  timestamp: string
  message: string
}

export interface Template {
  templateID: string
  aliases: string[]
  names: string[]
  public: boolean
  cpuCount: number
  memoryMB: number
  spawnCount: number
  updatedAt: string
}

export interface Snapshot {
  snapshotID: string
  sandboxID: string
  metadata?: Labels
  createdAt: string
}

export interface Job {
  templateID: string
  buildID: string
  name: string
  status: string
  createdAt: string
}

export interface Volume {
  volumeID: string
  name: string
  sizeMB: number
  usedBytes?: number
  node?: string
  createdAt: string
}

export interface Secret {
  secretID: string
  name: string
  placeholder: string
  currentVersion: number
  updatedAt: string
}

export interface Load {
  sandboxes: number
  vcpus: number
  memoryMiB: number
}

export interface Room {
  capacity: Load
  totalMiB: number
  availableMiB: number
  full?: string
}

export interface Host extends Room {
  release: string
  vmm: { vmm: string; version: string }
  running: number
  paused: number
  cache: { bytes: number; maxBytes: number; localBytes: number; hits: number; misses: number; fetchedBytes: number; pins: { name: string; bytes: number }[] | null }
}

export interface ClusterNode extends Room {
  name: string
  address: string
  state: string
  running: Load
  paused: number
}

export interface Team {
  name: string
  quota: Record<string, number | undefined>
  running: Load
  storedMiB: number
  volumeMiB: number
}

export interface Key {
  id: string
  role: string
  name?: string
  hint: string
  createdAt: string
  expiresAt?: string
}
