/**
 * The one selected source line of the page.
 *
 * It names its source by the text. So editors, outputs and the panel find each other with no wiring, and a cell that
 * was edited since it ran stops being linked, rather than being linked to the wrong lines.
 */
import { Store } from './store';

export interface Selection {
  /** The `bareLines` of a cell, or of one source of a report, and the position of the line among them. */
  lines: string[];
  index: number;
  /** What was clicked. It stays where it is, while everything else scrolls to the line. */
  by: object | null;
}

export const selection = new Store<Selection | null>(null);

export function isTileCell(text: string): boolean {
  return /^\s*%%tile\b/.test(text);
}

export function bareLines(text: string): string[] {
  return text.split('\n').map(line => line.trim());
}

/** Python sees a magic as a call, a comment or a blank line. */
const isRewritten = (line: string): boolean => line === '' || line === '# %%tile' || line.includes('get_ipython()');

/** Where the lines that Python saw start among those of a cell, or -1. */
export function offsetOf(part: string[], whole: string[]): number {
  if (part.every(isRewritten)) return -1;
  return whole.findIndex((_, offset) => part.every((line, at) => line === whole[offset + at] || isRewritten(line)));
}

/** The position of a report's selected line among those of a cell, or -1. */
export function positionIn(cell: string[], selected: Selection): number {
  const offset = offsetOf(selected.lines, cell);
  return offset < 0 || offset + selected.index >= cell.length ? -1 : offset + selected.index;
}
