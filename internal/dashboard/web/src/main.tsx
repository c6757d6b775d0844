import { render, type VNode } from 'preact'
import { useEffect, useState } from 'preact/hooks'
import { Link, Route, Router, Switch, useLocation } from 'wouter-preact'
import { get, signOut, token } from './api'
import { ask, Dialog } from './dialog'
import { Await, CallerContext, Empty, Heading } from './parts'
import { usePoll } from './poll'
import type { Caller } from './types'
import { HostView } from './views/host'
import { SandboxView } from './views/sandbox'
import { SandboxesView } from './views/sandboxes'
import { SignIn } from './views/signin'
import { SecretsView, VolumesView } from './views/storage'
import { TeamsView } from './views/teams'
import { BuildView, TemplatesView } from './views/templates'
import { TreeView } from './views/tree'
import './style.css'

function Navigation({ who }: { who: Caller }): VNode {
  const here = useLocation()[0].split('/')[1] || 'sandboxes'
  const pages = ['Sandboxes', 'Tree', 'Templates', 'Volumes', 'Secrets', 'Teams', ...(who.operator ? ['Host'] : [])]
  return (
    <header class="top">
      <strong>agentenv</strong>
      <nav aria-label="Main">
        {pages.map((page) => (
          <Link href={`/${page.toLowerCase()}`} aria-current={here === page.toLowerCase() ? 'page' : undefined}>
            {page}
          </Link>
        ))}
      </nav>
      <span class="dim">
        {who.team} · {who.role}
      </span>
      <button onClick={() => ask({ title: 'Signing out', action: 'Sign out', atOnce: true, run: signOut })}>Sign out</button>
    </header>
  )
}

function SignedIn(): VNode {
  const caller = usePoll('caller', (signal) => get<Caller>('/session', signal), 5)
  // Once it is known, each view shows its own failures.
  return (
    <Await value={caller.data ? { ...caller, error: undefined } : caller}>
      {(who) => (
        <CallerContext.Provider value={who}>
          <Navigation who={who} />
          <main>
            <Switch>
              <Route path="/" component={SandboxesView} />
              <Route path="/sandboxes" component={SandboxesView} />
              <Route path="/sandboxes/:id/:tab?">{({ id, tab }) => <SandboxView key={id} id={id} tab={tab ?? 'history'} />}</Route>
              <Route path="/tree" component={TreeView} />
              <Route path="/templates" component={TemplatesView} />
              <Route path="/templates/:template/builds/:build">{(of) => <BuildView key={of.build} template={of.template} build={of.build} />}</Route>
              <Route path="/volumes" component={VolumesView} />
              <Route path="/secrets" component={SecretsView} />
              <Route path="/teams" component={TeamsView} />
              <Route path="/host" component={HostView} />
              <Route>
                <Heading title="Not found" />
                <Empty>There is no such page.</Empty>
              </Route>
            </Switch>
          </main>
          <Dialog />
        </CallerContext.Provider>
      )}
    </Await>
  )
}

const codeInURL = (): string => (location.hash.startsWith('#code_') ? location.hash.slice(1) : '')

function App(): VNode {
  const [session, setSession] = useState(token)
  const [code, setCode] = useState(codeInURL)
  useEffect(() => {
    addEventListener('storage', () => setSession(token()))
    addEventListener('hashchange', () => setCode(codeInURL()))
  }, [])
  return <Router base="/ui">{session && !code ? <SignedIn key={session} /> : <SignIn key={code} code={code} done={() => setCode('')} />}</Router>
}

render(<App />, document.getElementById('app') as HTMLElement)
