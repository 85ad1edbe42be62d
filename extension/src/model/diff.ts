/** Compares two listings by line, then the lines that correspond by word. */
import { diffArrays } from 'diff';
import type { Span } from './highlight';

export interface Side {
  /** The index of the line in its listing. */
  index: number;
  /** The words that the other side lacks. Empty if the whole line is new or gone. */
  words: Span[];
}

export interface Row {
  changed: boolean;
  before?: Side;
  after?: Side;
}

/** Past this many edits a diff takes seconds and tells nothing, so the texts are shown as replaced. */
const MOST_EDITS = 3000;
/** The most pairs of lines of one hunk that are weighed against each other. */
const MOST_PAIRS = 60_000;
/** The share of their words that two lines must have in common to count as one line, edited. */
const LEAST_LIKENESS = 0.4;

const split = (line: string): string[] => line.match(/\w+|\s+|./gu) ?? [];
const vocabulary = (line: string): Set<string> => new Set(line.match(/\w+/g));

function likeness(first: Set<string>, second: Set<string>): number {
  let common = 0;
  for (const word of first) if (second.has(word)) common++;
  const share = (2 * common) / (first.size + second.size || 1);
  return share >= LEAST_LIKENESS ? share : -1;
}

/** The pairs of indices, in order, that make the lines of two lists most alike. */
function pairUp(before: string[], after: string[]): [number, number][] {
  if (before.length * after.length > MOST_PAIRS) return [];
  const [olds, news] = [before.map(vocabulary), after.map(vocabulary)];
  const best = Array.from({ length: olds.length + 1 }, () => new Float64Array(news.length + 1));
  for (let i = olds.length - 1; i >= 0; i--) {
    for (let j = news.length - 1; j >= 0; j--) {
      best[i][j] = Math.max(best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + likeness(olds[i], news[j]));
    }
  }
  const pairs: [number, number][] = [];
  for (let i = 0, j = 0; i < olds.length && j < news.length;) {
    if (best[i][j] === best[i + 1][j + 1] + likeness(olds[i], news[j])) pairs.push([i++, j++]);
    else if (best[i][j] === best[i + 1][j]) i++;
    else j++;
  }
  return pairs;
}

function changedWords(before: string, after: string): [Span[], Span[]] {
  const spans: [Span[], Span[]] = [[], []];
  const offsets = [before, after].map(line => line.length - line.trimStart().length);
  const changes = diffArrays(split(before.trim()), split(after.trim()), { maxEditLength: 300 }) ?? [];
  for (const { value, added, removed } of changes) {
    const length = value.join('').length;
    for (const side of added ? [1] : removed ? [0] : [0, 1]) {
      const start = offsets[side];
      offsets[side] += length;
      if (!added && !removed) continue;
      // One stray character between two changes reads better as part of them.
      const last = spans[side].at(-1);
      if (last && start - last[1] <= 1) last[1] = offsets[side];
      else spans[side].push([start, offsets[side]]);
    }
  }
  return spans;
}

/** The rows of one run of removed and added lines, which start at the given indices of their listings. */
function hunk(before: string[], after: string[], firstBefore: number, firstAfter: number): Row[] {
  const rows: Row[] = [];
  let [i, j] = [0, 0];
  const addUnpaired = (endBefore: number, endAfter: number): void => {
    while (i < endBefore || j < endAfter) {
      rows.push({
        changed: true,
        before: i < endBefore ? { index: firstBefore + i++, words: [] } : undefined,
        after: j < endAfter ? { index: firstAfter + j++, words: [] } : undefined,
      });
    }
  };
  for (const pair of pairUp(before, after)) {
    addUnpaired(...pair);
    const [gone, come] = changedWords(before[i], after[j]);
    rows.push({
      changed: true,
      before: { index: firstBefore + i++, words: gone },
      after: { index: firstAfter + j++, words: come },
    });
  }
  addUnpaired(before.length, after.length);
  return rows;
}

function compare(before: string[], after: string[], key: (line: string) => string): Row[] {
  const changes = diffArrays(before.map(key), after.map(key), { maxEditLength: MOST_EDITS });
  if (!changes) return hunk(before, after, 0, 0);
  const rows: Row[] = [];
  let [i, j, removed, added] = [0, 0, 0, 0];
  const flush = (): void => {
    for (const row of hunk(before.slice(i, i + removed), after.slice(j, j + added), i, j)) rows.push(row);
    [i, j, removed, added] = [i + removed, j + added, 0, 0];
  };
  for (const change of changes) {
    if (change.added) added += change.count;
    else if (change.removed) removed += change.count;
    else {
      flush();
      for (let count = 0; count < change.count; count++) {
        rows.push({ changed: false, before: { index: i++, words: [] }, after: { index: j++, words: [] } });
      }
    }
  }
  flush();
  return rows;
}

/** Indentation counts only when nothing else differs: a pass that wraps a loop has not changed its body. */
export function diffLines(before: string[], after: string[]): Row[] {
  const rows = compare(before, after, line => line.trim());
  return rows.some(row => row.changed) ? rows : compare(before, after, line => line);
}
