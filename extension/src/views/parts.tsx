/** Small parts that several views use. */
import type { ComponentChildren, VNode } from 'preact';
import { useMemo } from 'preact/hooks';
import { classes, plural } from '../model/format';
import { occurrences, tokenize, type Span } from '../model/highlight';
import { describeLine } from '../model/program';
import type { Language, Line, NoteData } from '../report';
import { useScene } from './context';

export function Highlighted(props: { text: string; language: Language; words?: Span[]; query?: string }): VNode {
  const { text, language, words, query = '' } = props;
  // Preact skips a node that it is given again, which keeps a long listing cheap to redraw.
  return useMemo(() => {
    const tokens = tokenize(text, language, { 'tw-word': words ?? [], 'tw-match': occurrences(text, query) });
    const indent = /^ */.exec(tokens[0]?.text ?? '')?.[0];
    if (indent) {
      tokens.splice(
        0,
        1,
        { text: indent, classes: 'tw-indent' },
        { ...tokens[0], text: tokens[0].text.slice(indent.length) },
      );
    }
    return (
      <span class="tw-text">
        {tokens.map(token => (token.classes ? <span class={token.classes}>{token.text}</span> : token.text))}
      </span>
    );
  }, [text, language, words, query]);
}

export function Choice<T extends string>(props: {
  label: string;
  options: T[];
  value: T;
  onChange: (value: T) => void;
}): VNode {
  return (
    <span class="tw-choice" role="group" aria-label={props.label}>
      {props.options.map(option => (
        <Toggle on={option === props.value} onChange={() => props.onChange(option)}>
          {option}
        </Toggle>
      ))}
    </span>
  );
}

export function Toggle(props: {
  on: boolean;
  title?: string;
  onChange: (on: boolean) => void;
  children: ComponentChildren;
}): VNode {
  return (
    <button class="tw-button" aria-pressed={props.on} title={props.title} onClick={() => props.onChange(!props.on)}>
      {props.children}
    </button>
  );
}

export function Search(props: { matches: number; onNext: (direction: number) => void }): VNode {
  const { state, view } = useScene();
  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.key !== 'Enter' && event.key !== 'Escape') return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === 'Enter') return props.onNext(event.shiftKey ? -1 : 1);
    view.update({ query: '' });
    (event.currentTarget as HTMLElement).closest<HTMLElement>('.tw-view')?.focus();
  };
  return (
    <span class="tw-search">
      <input
        type="text"
        aria-label="Search"
        placeholder="Search  /"
        title="Enter goes to the next match, Shift+Enter to the one before"
        spellcheck={false}
        value={state.query}
        onInput={event => view.update({ query: event.currentTarget.value })}
        onKeyDown={onKeyDown}
      />
      {state.query && <span class="tw-faint">{plural(props.matches, 'line')}</span>}
    </span>
  );
}

/** A source line quoted inside another view. Clicking it selects the line. */
export function Quote({ line }: { line: Line }): VNode | null {
  const scene = useScene();
  const at = scene.program.lines[line - 1];
  if (!at) return null;
  return (
    <button
      class={classes('tw-quote', scene.line === line && 'tw-lit')}
      title={at.text.trim()}
      onClick={() => scene.select(line)}
    >
      <span class="tw-faint">{describeLine(scene.program, line)}</span>
      <Highlighted text={at.text.trim()} language="python" />
    </button>
  );
}

/** A message of the compiler's, which puts names between backticks. */
export function Prose({ text }: { text: string }): VNode {
  const parts = text.split(/`([^`\n]+)`/);
  return <span>{parts.map((part, index) => (index % 2 ? <span class="tw-mono">{part}</span> : part))}</span>;
}

const NOTE_LABELS = { remark: 'remark', finding: 'fault', bank: 'banks', hint: 'hint' };

export function NoteText({ note }: { note: NoteData }): VNode {
  return (
    <div class={`tw-note tw-note-${note.kind}`}>
      <span class="tw-tag">{NOTE_LABELS[note.kind] ?? note.kind}</span>
      <Prose text={note.message} />
    </div>
  );
}

/** Names and their values. A fact with no value is left out. */
export function Facts({ facts }: { facts: [string, ComponentChildren][] }): VNode {
  return (
    <div class="tw-facts">
      {facts
        .filter(([, value]) => value || value === 0)
        .flatMap(([name, value]) => [<span class="tw-faint">{name}</span>, <span>{value}</span>])}
    </div>
  );
}
