import type { VNode } from 'preact'
import { useEffect, useState } from 'preact/hooks'
import { messageOf, redeem, signInWithKey, token } from '../api'
import { Heading } from '../parts'

export function SignIn({ code, done }: { code: string; done: () => void }): VNode {
  const [error, setError] = useState('')
  // Anybody can send a link of their own team, in which the user might then store a secret. So one never replaces a session unasked.
  const [replaces] = useState(() => !!code && !!token())
  const attempt = (signIn: Promise<void>): void => void signIn.then(done, (failure: unknown) => setError(messageOf(failure)))
  useEffect(() => {
    history.replaceState(null, '', location.pathname + location.search)
    if (code && !replaces) attempt(redeem(code))
  }, [])
  return (
    <main class="signin">
      <Heading title="Sign in" />
      {error && (
        <p class="failure" role="alert">
          {error}
        </p>
      )}
      {replaces ? (
        <>
          <p>You are signed in already. This link may be for another team.</p>
          <p class="row">
            <button onClick={done}>Stay as I am</button>
            <button onClick={() => attempt(redeem(code))}>Use the link</button>
          </p>
        </>
      ) : (
        <form
          onSubmit={(event) => {
            event.preventDefault()
            attempt(signInWithKey(String(new FormData(event.currentTarget).get('key')).trim()))
          }}
        >
          <p>
            Open the link that <code>agentenv ui</code> prints, or give a key. The browser does not keep the key.
          </p>
          <label>
            API key
            <input name="key" type="password" required pattern="\s*[!-~]+\s*" autocomplete="off" />
          </label>
          <button class="primary">Sign in</button>
        </form>
      )}
    </main>
  )
}
