import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef } from 'preact/hooks';
import { diffLines, type Row } from '../model/diff';
import { classes, duration, plural } from '../model/format';
import { contains } from '../model/highlight';
import { landing } from '../model/landing';
import { findStep, type Listing, type Step } from '../model/program';
import { handleKey, reveal, useScene } from './context';
import { Diff } from './Diff';
import { Choice, Prose, Search, Toggle } from './parts';
import { Source } from './Source';

/** The width of view that has room for the list of passes, and for two listings side by side as well. */
const LIST_WIDTH = 760;
const SPLIT_WIDTH = 1000;

/** Commands outside the view send it one of its keys in this event. */
export const KEY_EVENT = 'tile-workbench-key';

const KEYS = `] or j: next pass    [ or k: previous pass
n, p: next and previous change
u: unified or side by side    w: whole program
/: search    Esc: clear the selected line`;

const matchCount = (step: Step, query: string): number =>
  query ? step.listing.lines.filter(line => contains(line, query)).length : 0;

function PassList({ current, go }: { current: number; go: (index: number) => void }): VNode {
  const { program, state, view, kernel } = useScene();
  const box = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => reveal(box.current, box.current?.querySelector('[aria-selected=true]')), [current]);
  const { steps } = program;
  const slowest = Math.max(...steps.map(step => step.seconds)) || 1;
  const unchanged = steps.filter(step => !step.changed).length;
  return (
    <div class="tw-side">
      <div class="tw-list" role="listbox" aria-label="Passes" ref={box}>
        {steps.map(
          (step, index) =>
            (step.changed || state.showUnchanged || index === current) && (
              <div
                role="option"
                aria-selected={index === current}
                class={classes('tw-item', !step.changed && 'tw-faint')}
                title={`${step.name}: ${step.summary}`}
                style={{ '--tw-share': `${(100 * step.seconds) / slowest}%` }}
                onClick={event => (event.shiftKey ? view.update({ base: step.key }) : go(index))}
              >
                <span class="tw-name">{step.key}</span>
                {state.query ? (
                  <span class="tw-count">{matchCount(step, state.query) || ''}</span>
                ) : (
                  index > 0 && <span class="tw-time">{duration(step.seconds)}</span>
                )}
              </div>
            ),
        )}
        {kernel.error && !program.code.length && <div class="tw-item tw-bad">✕ the next pass failed</div>}
      </div>
      {unchanged > 0 && (
        <button class="tw-fold" onClick={() => view.update({ showUnchanged: !state.showUnchanged })}>
          {state.showUnchanged ? 'Fold' : 'Show'} {plural(unchanged, 'unchanged pass', 'unchanged passes')}
        </button>
      )}
    </div>
  );
}

function PassMenu(props: { label: string; value: number; onChange: (index: number) => void }): VNode {
  const { steps } = useScene().program;
  return (
    <select
      aria-label={props.label}
      title={props.label}
      value={props.value}
      onChange={event => props.onChange(Number(event.currentTarget.value))}
    >
      {steps.map((step, index) => (
        <option value={index}>{step.changed ? step.key : `${step.key} (unchanged)`}</option>
      ))}
    </select>
  );
}

/** Scrolls to the next or previous part that matches a selector, and says whether there was one. */
export function jump(
  box: HTMLElement | null,
  selector: string,
  direction: number,
  from = box?.querySelector('.tw-cursor'),
): boolean {
  const parts = [...(box?.querySelectorAll(selector) ?? [])];
  const at = from ? parts.indexOf(from) : -1;
  const next = parts[at < 0 && direction < 0 ? parts.length - 1 : at + direction];
  if (!next) return false;
  box?.querySelector('.tw-cursor')?.classList.remove('tw-cursor');
  next.classList.add('tw-cursor');
  reveal(box, next);
  return true;
}

/** The lit line that does the work of the selected one, in the later program if that has any. */
function litLine(box: HTMLElement | null): Element | undefined {
  const all = [...(box?.querySelectorAll('.tw-lit') ?? [])];
  const later = all.filter(line => !line.matches('.tw-removed'));
  const lit = later.length ? later : all;
  return lit[landing(lit.map(line => line.querySelector('.tw-text')?.textContent ?? ''))];
}

/** The size of a diff. Where a listing is cut, lines that only moved past the cut would count as removed. */
function Tally({ before, after, rows }: { before: Listing; after: Listing; rows: Row[] }): VNode {
  const cut = [after, before].find(listing => listing.omitted);
  if (cut) {
    const kept = cut.lines.length - 1;
    return (
      <span class="tw-warn">
        only the first {kept} of {plural(kept + (cut.omitted ?? 0), 'line')}
      </span>
    );
  }
  const added = rows.filter(row => row.changed && row.after).length;
  const removed = rows.filter(row => row.changed && row.before).length;
  if (!added && !removed) return <span class="tw-faint">no change</span>;
  return (
    <span>
      <span class="tw-good">+{added}</span> <span class="tw-bad">−{removed}</span>
    </span>
  );
}

export function Passes(): VNode {
  const { program, kernel, state, view, width, line, selectedBy } = useScene();
  const { steps } = program;
  const root = useRef<HTMLDivElement>(null);
  const box = useRef<HTMLDivElement>(null);

  const current = findStep(steps, state.pass, Boolean(kernel.error) && !program.code.length);
  const previous = steps.findLastIndex((step, index) => index < current && step.changed);
  const named = steps.findIndex(step => step.key === state.base);
  const base = named >= 0 ? named : Math.max(0, previous);
  const [before, after] = [steps[base].listing, steps[current].listing];
  const rows = useMemo(() => diffLines(before.lines, after.lines), [before, after]);
  const identical = !rows.some(row => row.changed);
  const unified = state.unified ?? width < SPLIT_WIDTH;

  const go = (index: number): void => view.update({ pass: steps[index].key });
  const neighbour = (direction: number, wanted = (step: Step) => step.changed || state.showUnchanged): number =>
    direction > 0
      ? steps.findIndex((step, index) => index > current && wanted(step))
      : steps.findLastIndex((step, index) => index < current && wanted(step));
  const move = (direction: number): void => {
    if (neighbour(direction) >= 0) go(neighbour(direction));
  };
  // The direction in which a search has just entered this pass.
  const entered = useRef(0);
  const nextMatch = (direction: number): void => {
    if (jump(box.current, '.tw-found', direction)) return;
    const hasMatch = (step: Step): boolean => step.changed && matchCount(step, state.query) > 0;
    const onward = neighbour(direction, hasMatch);
    const index = onward >= 0 ? onward : direction > 0 ? steps.findIndex(hasMatch) : steps.findLastIndex(hasMatch);
    if (index < 0 || index === current) return void jump(box.current, '.tw-found', direction, null);
    entered.current = direction;
    go(index);
  };

  const actions: Record<string, () => void> = {
    n: () => jump(box.current, '.tw-changed', 1),
    p: () => jump(box.current, '.tw-changed', -1),
    u: () => view.update({ unified: !unified }),
    w: () => view.update({ wholeProgram: !state.wholeProgram }),
    '/': () => root.current?.querySelector('input')?.focus(),
  };
  for (const key of [']', 'j', 'ArrowDown']) actions[key] = () => move(1);
  for (const key of ['[', 'k', 'ArrowUp']) actions[key] = () => move(-1);

  useLayoutEffect(() => {
    const element = root.current;
    const listener = (event: Event): void => actions[(event as CustomEvent<string>).detail]?.();
    element?.addEventListener(KEY_EVENT, listener);
    return () => element?.removeEventListener(KEY_EVENT, listener);
  });
  useLayoutEffect(() => {
    if (selectedBy !== box) reveal(box.current, litLine(box.current));
  }, [line, selectedBy]);
  useLayoutEffect(() => {
    if (entered.current) jump(box.current, '.tw-found', entered.current, null);
    else {
      const first = (part: string): Element | null | undefined => box.current?.querySelector(part);
      reveal(box.current, first('.tw-found') ?? litLine(box.current) ?? first('.tw-changed > *'));
    }
    entered.current = 0;
  }, [rows, state.query, unified]);

  const onKeyDown = (event: KeyboardEvent): void => {
    const target = event.target as Element;
    const scrollsSource = target.matches('.tw-source') && event.key.startsWith('Arrow');
    if (!target.matches('input, select') && !scrollsSource) handleKey(event, actions);
  };

  return (
    <div class="tw-view tw-passes" tabIndex={0} ref={root} onKeyDown={onKeyDown}>
      {width >= LIST_WIDTH && <PassList current={current} go={go} />}
      <div class="tw-main">
        <div class="tw-toolbar">
          <span class="tw-choice">
            <button
              class="tw-button"
              aria-label="Previous pass"
              title={KEYS}
              aria-disabled={neighbour(-1) < 0}
              onClick={() => move(-1)}
            >
              ‹
            </button>
            <button
              class="tw-button"
              aria-label="Next pass"
              title={KEYS}
              aria-disabled={neighbour(1) < 0}
              onClick={() => move(1)}
            >
              ›
            </button>
          </span>
          <span class="tw-compare">
            <PassMenu
              label="Compare with"
              value={base}
              onChange={index => view.update({ base: index === previous ? null : steps[index].key })}
            />
            {named >= 0 && (
              <button
                class="tw-button"
                title="Compare each pass with the one before"
                onClick={() => view.update({ base: null })}
              >
                Unpin
              </button>
            )}
            →
            <PassMenu label="Pass" value={current} onChange={go} />
          </span>
          <Search matches={matchCount(steps[current], state.query)} onNext={nextMatch} />
          <Choice
            label="Form of the diff"
            options={['Split', 'Unified']}
            value={unified ? 'Unified' : 'Split'}
            onChange={form => view.update({ unified: form === 'Unified' })}
          />
          <Toggle
            on={state.wholeProgram}
            title="Show unchanged lines too (w)"
            onChange={wholeProgram => view.update({ wholeProgram })}
          >
            Whole
          </Toggle>
        </div>
        <div class="tw-caption">
          <span class="tw-grow">
            <Prose text={steps[current].summary} />
          </span>
          {current === base && !after.omitted ? (
            <span class="tw-faint">{plural(after.lines.length, 'line')}</span>
          ) : (
            <Tally {...{ before, after, rows }} />
          )}
        </div>
        <Diff
          key={`${base} ${current}`}
          {...{ before, after, rows, box }}
          unified={unified || identical}
          whole={state.wholeProgram || identical}
          query={state.query}
        />
        {state.showSource && program.lines.length > 0 && <Source origins={after.origins} />}
      </div>
    </div>
  );
}
