/** Numbers as an engineer writes them. */

export function significant(value: number): string {
  const size = Math.abs(value);
  if (size && (size < 0.001 || size >= 1e6)) return value.toExponential(1).replace('.0e', 'e').replace('e+', 'e');
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

function scaled(value: number, base: number, units: string[]): string {
  let power = 0;
  while (power < units.length - 1 && value >= base ** (power + 1)) power++;
  return `${significant(value / base ** power)} ${units[power]}`;
}

export const duration = (seconds: number): string => scaled(seconds * 1e6, 1000, ['µs', 'ms', 's']);
export const bytes = (count: number): string => scaled(count, 1024, ['B', 'KiB', 'MiB', 'GiB']);
export const flopRate = (rate: number): string => scaled(rate / 1e6, 1000, ['MFLOP/s', 'GFLOP/s', 'TFLOP/s']);
export const byteRate = (rate: number): string => scaled(rate / 1e6, 1000, ['MB/s', 'GB/s']);
export const integer = (count: number): string => count.toLocaleString('en-US');
export const percent = (share: number): string => `${Math.round(share * 100)}%`;

export function plural(count: number, noun: string, nouns = `${noun}s`): string {
  return `${integer(count)} ${count === 1 ? noun : nouns}`;
}

export function range(count: number, first = 0): number[] {
  return Array.from({ length: Math.max(0, count) }, (_, index) => first + index);
}

export function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(high, value));
}

/** The class attribute for those of `names` that are not switched off. */
export function classes(...names: (string | false | 0 | null | undefined)[]): string {
  return names.filter(Boolean).join(' ');
}
