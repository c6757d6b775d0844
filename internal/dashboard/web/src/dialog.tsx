// The one dialog, through which every change is asked for and its failure shown.

import { type ComponentChildren, isValidElement, type VNode } from 'preact'
import { useEffect, useLayoutEffect, useRef, useState } from 'preact/hooks'
import { messageOf } from './api'
import { visible } from './format'
import { refreshAll } from './poll'

export interface Field {
  name: string
  label: string
  value?: string | number
  type?: 'number' | 'password'
  optional?: boolean
  choices?: string[]
}

export interface Question {
  title: string
  action: string
  text?: ComponentChildren
  danger?: boolean
  /** It runs without waiting for a click. */
  atOnce?: boolean
  fields?: Field[]
  /** What it returns is shown before the dialog closes. */
  run: (value: (name: string) => string) => Promise<VNode | unknown>
}

let show: (question: Question) => void = () => undefined
export const ask = (question: Question): void => show(question)

export const confirmDelete = (what: string, text: string, run: () => Promise<unknown>, action = 'Delete'): void =>
  ask({ title: `${action} ${what}?`, text, action, danger: true, run })

function Input({ field }: { field: Field }): VNode {
  return (
    <label>
      {field.label}
      {field.choices ? (
        <select name={field.name}>
          {field.choices.map((choice) => (
            <option>{choice}</option>
          ))}
        </select>
      ) : (
        <input name={field.name} type={field.type ?? 'text'} min={0} defaultValue={String(field.value ?? '')} required={!field.optional} autocomplete="off" />
      )}
    </label>
  )
}

function Form({ question, close }: { question: Question; close: () => void }): VNode {
  const [state, setState] = useState<{ busy?: boolean; error?: string; result?: VNode }>({})
  const run = async (values: FormData): Promise<void> => {
    setState({ busy: true })
    try {
      const result = await question.run((name) => String(values.get(name) ?? ''))
      if (isValidElement(result)) setState({ result })
      else close()
    } catch (error) {
      setState({ error: messageOf(error) })
    }
    refreshAll()
  }
  useEffect(() => void (question.atOnce && run(new FormData())), [])
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault()
        void run(new FormData(event.currentTarget))
      }}
    >
      <h2 id="question">{question.title}</h2>
      {state.result ?? (
        <>
          {question.text && <p>{question.text}</p>}
          {question.fields?.map((field) => <Input field={field} />)}
        </>
      )}
      {state.error && (
        <p class="failure" role="alert">
          {visible(state.error)}
        </p>
      )}
      <p class="row end">
        <button type="button" onClick={close}>
          {state.busy || state.result ? 'Close' : 'Cancel'}
        </button>
        {!state.result && (
          <button class={question.danger ? 'danger' : 'primary'} disabled={state.busy}>
            {state.busy ? 'Working…' : question.action}
          </button>
        )}
      </p>
    </form>
  )
}

export function Dialog(): VNode {
  const [asked, setAsked] = useState<{ question: Question; key: number }>()
  const dialog = useRef<HTMLDialogElement>(null)
  show = (question) => setAsked((last) => ({ question, key: (last?.key ?? 0) + 1 }))
  useLayoutEffect(() => asked && dialog.current?.showModal(), [asked])
  // Work that outlasts its dialog must not close the next one.
  const latest = useRef(asked)
  latest.current = asked
  return (
    <dialog ref={dialog} aria-labelledby="question">
      {asked && <Form key={asked.key} question={asked.question} close={() => latest.current === asked && dialog.current?.close()} />}
    </dialog>
  )
}
