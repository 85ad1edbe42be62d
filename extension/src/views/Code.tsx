import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { classes, plural, range } from '../model/format';
import { contains } from '../model/highlight';
import { describeLine } from '../model/program';
import type { Code as CodeData } from '../report';
import { handleKey, isPlainClick, useScene, useSize } from './context';
import { Choice, Highlighted, Search } from './parts';
import { lineStyle, Source } from './Source';

/** As in the style sheet. Lines do not wrap, so only those in sight are drawn. */
const LINE_HEIGHT = 18;
const OVERSCAN = 20;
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

export function Code(): VNode {
  const { program, state, view, width, line, selectedBy, select } = useScene();
  const code = program.code.find(code => code.label === state.code) ?? program.code[0];
  const lines = useMemo(() => (code.text ? code.text.trimEnd().replace(/\t/g, '    ').split('\n') : []), [code]);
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
    show(lit[0]);
    setCursor(lit[0]);
  }, [lit, selectedBy]);
  useLayoutEffect(() => {
    if (!found.length) return;
    show(found[0]);
    setCursor(found[0]);
  }, [found]);

  const onKeyDown = (event: KeyboardEvent): void => {
    if ((event.target as Element).matches('input')) return;
    const among = found.length ? found : lit;
    handleKey(event, {
      n: () => step(among, 1),
      p: () => step(among, -1),
      '/': () => root.current?.querySelector('input')?.focus(),
    });
  };

  const first = Math.max(0, Math.min(lines.length, Math.floor(top / LINE_HEIGHT)) - OVERSCAN);
  const count = Math.min(lines.length - first, Math.ceil(height / LINE_HEIGHT) + 2 * OVERSCAN);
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
              {plural(lines.length, 'line')}
              {line > 0 && origins.length > 0 && `, none from ${describeLine(program, line)}`}
            </span>
          )}
        </span>
        <Search matches={found.length} onNext={direction => step(found, direction)} />
        {code.text && <CopyButton text={code.text} />}
        {code.text && (
          <button class="tw-button" title={`Save as ${code.filename}`} onClick={() => save(code)}>
            Save
          </button>
        )}
      </div>
      {code.note && <div class="tw-caption">{code.note}</div>}
      <div class={width >= BESIDE_WIDTH ? 'tw-beside' : 'tw-main'}>
        <div class="tw-code tw-mono" ref={box} onScroll={event => setTop(event.currentTarget.scrollTop)}>
          <div
            style={{
              height: `${lines.length * LINE_HEIGHT}px`,
              paddingTop: `${first * LINE_HEIGHT}px`,
              minWidth: `${longest + 10}ch`,
            }}
          >
            {range(count, first).map(at => (
              <div
                key={at}
                class={classes('tw-line', line && origins[at] === line && 'tw-lit', at === cursor && 'tw-cursor')}
                style={lineStyle(origins[at], lines[at])}
                onClick={() => origins[at] && isPlainClick() && select(origins[at], box)}
              >
                <span class="tw-gutter">{at + 1}</span>
                <Highlighted text={lines[at]} language={code.language} query={state.query} />
              </div>
            ))}
          </div>
        </div>
        {linked && <Source origins={origins} />}
      </div>
    </div>
  );
}
