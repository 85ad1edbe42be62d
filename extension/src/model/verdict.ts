/** What a report says of a kernel in a few words. `workbench/report/page.py` says the same in pages that run no script. */
import type { CheckData, KernelData } from '../report';

/** What the notebook around a report knows of it. */
export interface Standing {
  /** Why its verdict no longer describes what the cell shows: the text changed, or a new result is on its way. */
  outdated?: 'edited' | 'running';
  /** Whether the kernel behind its controls answers. */
  controls?: 'live' | 'awaited' | 'gone';
}

export const sizeOf = (check: CheckData): number => check.shape.reduce((product, extent) => product * extent, 1);
export const isSampled = (check: CheckData): boolean => check.compared < sizeOf(check);

export function wentWrong(kernel: KernelData): boolean {
  return Boolean(kernel.error) || kernel.checks.some(check => !check.passed);
}

export function verdict(kernel: KernelData, { outdated }: Standing): { text: string; tone: string } {
  if (outdated) return { text: outdated === 'edited' ? 'Edited since it ran' : 'Running…', tone: 'tw-faint' };
  if (kernel.pending) return { text: 'Not checked yet', tone: 'tw-faint' };
  if (typeof kernel.culprit === 'string') return { text: '✕ The compiler is at fault', tone: 'tw-bad' };
  if (kernel.error) return { text: `✕ ${kernel.error.kind}`, tone: 'tw-bad' };
  if (wentWrong(kernel)) return { text: '✕ Wrong', tone: 'tw-bad' };
  if (kernel.partly || kernel.checks.some(isSampled)) return { text: 'Partly checked', tone: 'tw-warn' };
  if (kernel.checks.some(check => check.nans)) return { text: '✓ Right, with NaNs', tone: 'tw-warn' };
  if (kernel.checks.some(check => check.compared)) return { text: '✓ Right', tone: 'tw-good' };
  return { text: kernel.run === 'none' ? 'Compiled' : 'Not checked', tone: 'tw-faint' };
}
