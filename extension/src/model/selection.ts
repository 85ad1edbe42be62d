/**
 * The one selected source line of the page.
 *
 * It names its source by the text. So the cell's editor, its output and the panel find each other with no wiring,
 * and a cell that was edited since it ran stops being linked, rather than being linked to the wrong lines.
 */
import { Store } from './store';

export interface Selection {
  /** The `fingerprint` of the source. */
  source: string;
  /** The number shown beside the line. */
  number: number;
  /** What was clicked. It stays where it is, while everything else scrolls to the line. */
  by: object | null;
}

export const selection = new Store<Selection | null>(null);

export function isTileCell(text: string): boolean {
  return /^\s*%%tile\b/.test(text);
}

/** What a cell has in common with its body as the kernel received it. */
export function fingerprint(text: string): string {
  return text
    .replace(/^\s*%%tile\b.*/, '')
    .replace(/[ \t\r]+$/gm, '')
    .trim();
}
