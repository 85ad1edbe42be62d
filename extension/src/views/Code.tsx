import type { RefObject, VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { classes, plural, range } from '../model/format';
import { contains } from '../model/highlight';
import { landing } from '../model/landing';
import { describeLine, isCut } from '../model/program';
import type { CodeData } from '../report';
import { handleKey, isPlainClick, useScene, useSize } from './context';
import { Choice, Highlighted, Search } from './parts';
import { lineStyle, Source } from './Source';

/** As in the style sheet. Lines do not wrap, so their places are known without drawing them. */
const LINE_HEIGHT = 18;
const CHUNK_LINES = 32;
const BESIDE_WIDTH = 760;

function save({ text, filename }: CodeData): void {
  const url = URL.createObjectURL(new Blob([text], { type: 'text/plain' }));
  Object.assign(document.createElement('a'), { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10_000);
}

async function copy(text: string): Promise<void> {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A server reached over plain HTTP has no clipboard API.
  const area = Object.assign(document.createElement('textarea'), { value: text });
  area.style.position = 'fixed';
  document.body.append(area);
  area.select();
  const copied = document.execCommand('copy');
  area.remove();
  if (!copied) throw new Error('The browser refused to copy.');
}

function CopyButton({ text }: { text: string }): VNode {
  const [label, setLabel] = useState('Copy');
  const report = (outcome: string): void => {
    setLabel(outcome);
    setTimeout(() => setLabel('Copy'), 1500);
  };
  const onClick = (): void => {
    copy(text).then(
      () => report('Copied'),
      () => report('Not allowed'),
    );
  };
  return (
    <button class="tw-button" onClick={onClick}>
      {label}
    </button>
  );
}

interface ChunkProps {
  code: CodeData;
  lines: string[];
  first: number;
  /** Whether it has been in sight. */
  seen: boolean;
  cursor: number;
  box: RefObject<HTMLDivElement>;
}

/**
 * Some lines of a listing. They are bare text until they come into sight, and are never taken out of the page, so that
 * a selection holds everything between its ends.
 */
function Chunk({ code, lines, first, seen, cursor, box }: ChunkProps): VNode {
  const { line, select, state } = useScene();
  const own = range(Math.min(CHUNK_LINES, lines.length - first), first);
  const draw = (at: number): VNode => {
    const origin = code.origins?.[at];
    return (
      <div
        class={classes('tw-line', line && origin === line && 'tw-lit', at === cursor && 'tw-cursor')}
        style={lineStyle(origin, lines[at])}
        onClick={() => origin && isPlainClick() && select(origin, box)}
      >
        <span class="tw-gutter" data-number={at + 1} />
        {lines[at] ? <Highlighted text={lines[at]} language={code.language} query={state.query} /> : <br />}
      </div>
    );
  };
  return useMemo(
    () => (
      <div class="tw-chunk" style={{ height: `${own.length * LINE_HEIGHT}px` }}>
        {seen ? own.map(draw) : own.map(at => `${lines[at]}\n`).join('')}
      </div>
    ),
    [lines, seen, seen && line, seen && state.query, own.includes(cursor) && cursor],
  );
}

export function Code(): VNode {
  const { program, state, view, width, line, selectedBy } = useScene();
  const code = program.code.find(code => code.label === state.code) ?? program.code[0];
  const lines = useMemo(() => (code.text ? code.text.trimEnd().split('\n') : []), [code]);
  const origins = useMemo(() => code.origins ?? [], [code]);
  const longest = useMemo(() => lines.reduce((most, text) => Math.max(most, text.length), 0), [lines]);
  const lit = useMemo(() => range(lines.length).filter(at => line && origins[at] === line), [lines, origins, line]);
  const found = useMemo(() => range(lines.length).filter(at => contains(lines[at], state.query)), [lines, state.query]);

  const root = useRef<HTMLDivElement>(null);
  const box = useRef<HTMLDivElement>(null);
  const { height } = useSize(box);
  const [top, setTop] = useState(0);
  const [cursor, setCursor] = useState(-1);

  const show = (index: number): void => {
    const element = box.current;
    if (!element) return;
    const offset = index * LINE_HEIGHT - element.scrollTop;
    if (offset < 0 || offset > element.clientHeight - LINE_HEIGHT)
      element.scrollTop += offset - element.clientHeight / 4;
    setTop(element.scrollTop);
  };
  const step = (among: number[], direction: number): void => {
    if (!among.length) return;
    const next = direction > 0 ? among.find(at => at > cursor) : among.findLast(at => at < cursor);
    const index = next ?? among[direction > 0 ? 0 : among.length - 1];
    setCursor(index);
    show(index);
  };

  useLayoutEffect(() => {
    // Helpers come first in a file, but the reader wants the kernel.
    const entry = lines.findIndex(text => /__global__|\.entry\b|@cute\.kernel/.test(text));
    if (box.current) box.current.scrollTop = Math.max(0, entry) * LINE_HEIGHT;
    setTop(box.current?.scrollTop ?? 0);
    setCursor(-1);
  }, [lines]);
  useLayoutEffect(() => {
    if (selectedBy === box || !lit.length) return;
    const index = lit[landing(lit.map(at => lines[at]))];
    show(index);
    setCursor(index);
  }, [lit, selectedBy]);
  useLayoutEffect(() => {
    if (!found.length) return;
    show(found[0]);
    setCursor(found[0]);
  }, [found]);

  const onKeyDown = (event: KeyboardEvent): void => {
    if ((event.target as Element).matches('input')) return;
    if (event.key.toLowerCase() === 'a' && (event.ctrlKey || event.metaKey) && box.current) {
      event.preventDefault();
      event.stopPropagation();
      return getSelection()?.selectAllChildren(box.current);
    }
    const among = found.length ? found : lit;
    handleKey(event, {
      n: () => step(among, 1),
      p: () => step(among, -1),
      '/': () => root.current?.querySelector('input')?.focus(),
    });
  };

  const seen = useMemo(() => new Set<number>(), [lines]);
  const chunkAt = (offset: number): number => Math.floor(offset / LINE_HEIGHT / CHUNK_LINES);
  for (let chunk = chunkAt(top) - 1; chunk <= chunkAt(top + height) + 1; chunk++) seen.add(chunk);
  const isWhole = Boolean(code.text) && !isCut(code);
  const linked = state.showSource && origins.some(Boolean);
  return (
    <div class="tw-view tw-main" tabIndex={0} ref={root} onKeyDown={onKeyDown}>
      <div class="tw-toolbar">
        <Choice
          label="Language"
          options={program.code.map(code => code.label)}
          value={code.label}
          onChange={code => view.update({ code })}
        />
        <span class="tw-grow">
          {lit.length > 0 ? (
            <button class="tw-link" title="Go to the next of them (n)" onClick={() => step(lit, 1)}>
              {plural(lit.length, 'line')} from {describeLine(program, line)} ↓
            </button>
          ) : (
            <span class="tw-faint">
              {isCut(code) && 'The first '}
              {plural(lines.length, 'line')}
              {line > 0 && origins.length > 0 && `, none from ${describeLine(program, line)}`}
            </span>
          )}
        </span>
        <Search matches={found.length} onNext={direction => step(found, direction)} />
        {isWhole && <CopyButton text={code.text} />}
        {isWhole && (
          <button class="tw-button" title={`Save as ${code.filename}`} onClick={() => save(code)}>
            Save
          </button>
        )}
      </div>
      {code.note && (
        <div class="tw-caption">
          {code.note} {isCut(code) && 'Run the cell again to copy or save them.'}
        </div>
      )}
      <div class={width >= BESIDE_WIDTH ? 'tw-beside' : 'tw-main'}>
        <div class="tw-code tw-mono" ref={box} onScroll={event => setTop(event.currentTarget.scrollTop)}>
          <div style={{ minWidth: `${longest + 16}ch` }}>
            {range(Math.ceil(lines.length / CHUNK_LINES)).map(chunk => (
              <Chunk {...{ code, lines, cursor, box }} first={chunk * CHUNK_LINES} seen={seen.has(chunk)} />
            ))}
          </div>
        </div>
        {linked && <Source origins={origins} />}
      </div>
    </div>
  );
}
