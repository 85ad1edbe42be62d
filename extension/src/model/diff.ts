/** Compares two listings by line, then the lines that correspond by word. */
import { diffArrays } from 'diff';
import { range } from './format';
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

/** A piece of a line. Two are the same if their keys are. */
export interface Word {
  text: string;
  key: string;
}

/** A listing as it is compared. Two lines are the same if their keys are. */
export interface Keyed {
  keys: string[];
  words: (index: number) => Word[];
}

/** Past this many edits a diff takes seconds and tells nothing, so the texts are shown as replaced. */
const MOST_EDITS = 3000;
/** The most pairs of lines of one hunk that are weighed against each other. */
const MOST_PAIRS = 60_000;
/** The share of their words that two lines must have in common to count as one line, edited. */
const LEAST_LIKENESS = 0.4;

export const split = (line: string): Word[] => (line.match(/\w+|\s+|./gu) ?? []).map(text => ({ text, key: text }));
const vocabulary = (line: Word[]): Set<string> => new Set(line.map(word => word.key).filter(key => /\w/.test(key)));

function likeness(first: Set<string>, second: Set<string>): number {
  let common = 0;
  for (const word of first) if (second.has(word)) common++;
  const share = (2 * common) / (first.size + second.size || 1);
  return share >= LEAST_LIKENESS ? share : -1;
}

/** The pairs of indices, in order, that make the lines of two lists most alike. */
function pairUp(before: Word[][], after: Word[][]): [number, number][] {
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

function changedWords(...lines: [Word[], Word[]]): [Span[], Span[]] {
  const spans: [Span[], Span[]] = [[], []];
  const offsets = lines.map(([first]) => (first && /^\s/.test(first.key) ? first.text.length : 0));
  const rest = lines.map((words, side) => words.slice(offsets[side] ? 1 : 0));
  const [before, after] = rest.map(words => words.map(word => word.key));
  for (const { count, added, removed } of diffArrays(before, after, { maxEditLength: 300 }) ?? []) {
    for (const side of added ? [1] : removed ? [0] : [0, 1]) {
      const start = offsets[side];
      for (const word of rest[side].splice(0, count)) offsets[side] += word.text.length;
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
function hunk(before: Word[][], after: Word[][], firstBefore: number, firstAfter: number): Row[] {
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

/** The indices of the lines that two lists have in common, in order. */
export function matches(before: string[], after: string[]): [number, number][] {
  // A line that the other list lacks cannot match, and leaving those out keeps a large edit cheap.
  const [olds, news] = [
    [before, after],
    [after, before],
  ].map(([own, other]) => {
    const known = new Set(other);
    return range(own.length).filter(at => known.has(own[at]));
  });
  const [first, second] = [olds.map(at => before[at]), news.map(at => after[at])];
  const pairs: [number, number][] = [];
  let [i, j] = [0, 0];
  for (const { count, added, removed } of diffArrays(first, second, { maxEditLength: MOST_EDITS }) ?? []) {
    if (added) j += count;
    else if (removed) i += count;
    else for (let left = count; left > 0; left--) pairs.push([olds[i++], news[j++]]);
  }
  return pairs;
}

export function diffKeyed(before: Keyed, after: Keyed): Row[] {
  const rows: Row[] = [];
  let [i, j] = [0, 0];
  const addChanged = (endBefore: number, endAfter: number): void => {
    const [gone, come] = [range(endBefore - i, i).map(before.words), range(endAfter - j, j).map(after.words)];
    if (gone.length || come.length) for (const row of hunk(gone, come, i, j)) rows.push(row);
    [i, j] = [endBefore, endAfter];
  };
  for (const pair of matches(before.keys, after.keys)) {
    addChanged(...pair);
    rows.push({ changed: false, before: { index: i++, words: [] }, after: { index: j++, words: [] } });
  }
  addChanged(before.keys.length, after.keys.length);
  return rows;
}

export const keyed = (lines: string[], keys = lines): Keyed => ({ keys, words: index => split(lines[index]) });

/** Indentation counts only when nothing else differs: a pass that wraps a loop has not changed its body. */
export function diffLines(before: string[], after: string[]): Row[] {
  const trimmed = (lines: string[]): Keyed =>
    keyed(
      lines,
      lines.map(line => line.trim()),
    );
  const rows = diffKeyed(trimmed(before), trimmed(after));
  return rows.some(row => row.changed) ? rows : diffKeyed(keyed(before), keyed(after));
}
