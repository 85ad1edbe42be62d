import type { RefObject, VNode } from 'preact';
import { useContext, useMemo, useState } from 'preact/hooks';
import type { Row, Side } from '../model/diff';
import { classes, plural } from '../model/format';
import { contains } from '../model/highlight';
import type { Listing } from '../model/program';
import type { Language } from '../report';
import { isPlainClick, SceneContext } from './context';
import { Highlighted } from './parts';
import { lineStyle } from './Source';

/** Unchanged lines kept on each side of a change. */
const CONTEXT = 3;
/** Lines wrap, so they cannot be drawn on demand by their height. A longer diff is drawn in parts. */
const PAGE = 600;

export interface DiffListing extends Listing {
  /** Python, unless it says otherwise. */
  language?: Language;
  /** Those beside its lines, if they do not count from 1. */
  numbers?: number[] | null;
}

interface Props {
  before: DiffListing;
  after: DiffListing;
  rows: Row[];
  unified: boolean;
  /** Fold nothing. */
  whole?: boolean;
  query?: string;
  box?: RefObject<HTMLDivElement>;
}

/** A run of rows, from `start` up to `end`. */
interface Run {
  start: number;
  end: number;
  kind: 'same' | 'changed' | 'folded';
}

function foldRuns(rows: Row[], shown: boolean[]): Run[] {
  const runs: Run[] = [];
  rows.forEach((row, index) => {
    const alone = shown[index - 1] !== false && shown[index + 1] !== false;
    const kind = row.changed ? 'changed' : shown[index] || alone ? 'same' : 'folded';
    const last = runs.at(-1);
    if (last?.kind === kind) last.end++;
    else runs.push({ start: index, end: index + 1, kind });
  });
  return runs;
}

/** In a unified diff an edited line stays next to what it was, and the lines between those are grouped. */
function editGroups(rows: Row[]): Row[][] {
  const groups: Row[][] = [[]];
  for (const row of rows) {
    if (row.before?.words.length || row.after?.words.length) groups.push([row], []);
    else groups[groups.length - 1].push(row);
  }
  return groups;
}

/** Give it a new `key` when the listings change, so that it forgets what was unfolded. */
export function Diff({ before, after, rows, unified, whole, query = '', box }: Props): VNode {
  const { line: selected, select } = useContext(SceneContext) ?? {};
  const [opened, setOpened] = useState<Run[]>([]);
  const [pages, setPages] = useState(1);

  const { runs, limit } = useMemo(() => {
    const shown = rows.map(() => Boolean(whole));
    let lastSought = 0;
    rows.forEach((row, index) => {
      const side = row.after?.index ?? -1;
      const sought = (selected && after.origins[side] === selected) || contains(after.lines[side] ?? '', query);
      if (sought) lastSought = index;
      if (sought || row.changed) shown.fill(true, Math.max(0, index - CONTEXT), index + CONTEXT + 1);
    });
    for (const { start, end } of opened) shown.fill(true, start, end);
    let [limit, room] = [0, pages * PAGE];
    while (limit < rows.length && (room > 0 || limit <= lastSought)) room -= Number(shown[limit++]);
    return { runs: foldRuns(rows.slice(0, limit), shown), limit };
  }, [rows, after, whole, selected, query, opened, pages]);

  const half = (current: boolean, side: Side | undefined, sign: string): VNode => {
    const listing = current ? after : before;
    if (!side) return <div class="tw-line tw-absent" />;
    const [text, origin] = [listing.lines[side.index], listing.origins[side.index]];
    return (
      <div
        class={classes(
          'tw-line',
          sign && (current ? 'tw-added' : 'tw-removed'),
          origin && origin === selected && 'tw-lit',
          current && contains(text, query) && 'tw-found',
        )}
        style={lineStyle(origin, text)}
        onClick={() => origin && isPlainClick() && select?.(origin, box)}
      >
        <span class="tw-gutter" data-sign={sign}>
          {listing.numbers?.[side.index] ?? side.index + 1}
        </span>
        <Highlighted text={text} language={listing.language ?? 'python'} words={side.words} query={query} />
      </div>
    );
  };

  const lines = (run: Row[], changed: boolean): VNode[] => {
    const [minus, plus] = changed ? ['−', '+'] : ['', ''];
    if (!unified) return run.flatMap(row => [half(false, row.before, minus), half(true, row.after, plus)]);
    return editGroups(run).flatMap(group => [
      ...group.filter(row => changed && row.before).map(row => half(false, row.before, minus)),
      ...group.filter(row => row.after).map(row => half(true, row.after, plus)),
    ]);
  };

  return (
    <div class={classes('tw-diff tw-mono', unified ? 'tw-unified' : 'tw-split')} ref={box}>
      {runs.map(run =>
        run.kind === 'folded' ? (
          <button key={run.start} class="tw-fold" onClick={() => setOpened([...opened, run])}>
            ⋯ {plural(run.end - run.start, 'unchanged line')}
          </button>
        ) : (
          <div key={run.start} class={`tw-run tw-${run.kind}`}>
            {lines(rows.slice(run.start, run.end), run.kind === 'changed')}
          </div>
        ),
      )}
      {limit < rows.length && (
        <button class="tw-fold" onClick={() => setPages(pages + 4)}>
          ⋯ {plural(rows.length - limit, 'more line')}
        </button>
      )}
    </div>
  );
}
