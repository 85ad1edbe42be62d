/** The colours of heat maps. Blue against orange, and stripes for the rest, survive every kind of colour blindness. */
import type { Rgb } from './colours';
import { clamp, range } from './format';
import type { Exact, Values } from './writes';

export type Quantity = 'Value' | 'Expected' | 'Difference';

export interface Special {
  label: string;
  /** What is written in its cell. */
  sign: string;
  light: Rgb;
  dark?: Rgb;
  /** The direction across its stripes, in degrees. */
  stripes?: 0 | 45 | 90;
}

const NAN: Special = { label: 'NaN', sign: 'NaN', light: [0, 0, 0], dark: [255, 255, 255] };
const ABOVE: Special = { label: '+∞', sign: '∞', light: [245, 225, 60], stripes: 90 };
const BELOW: Special = { label: '−∞', sign: '-∞', light: [110, 205, 175], stripes: 0 };
export const BLANK: Special = { label: 'never written', sign: '', light: [176, 170, 186], stripes: 45 };
export const SPECIALS = [NAN, ABOVE, BELOW, BLANK];

/** Zero, and halfway to and at each end of the scale. */
const RAMPS: Record<'light' | 'dark', Record<'zero', Rgb> & Record<'cool' | 'warm', [Rgb, Rgb]>> = {
  light: {
    zero: [240, 240, 238],
    cool: [
      [110, 170, 215],
      [28, 96, 176],
    ],
    warm: [
      [246, 165, 90],
      [196, 72, 10],
    ],
  },
  dark: {
    zero: [42, 45, 52],
    cool: [
      [42, 104, 176],
      [104, 184, 255],
    ],
    warm: [
      [172, 86, 28],
      [255, 152, 64],
    ],
  },
};

/** The least shade of a wrong element, so that a small error shows beside a large one. */
const FAINTEST_ERROR = 0.35;
/** Past a gap of this ratio a value, such as a mask of -1e30, would leave the others no colour. */
const GAP = 1000;

/** A shade runs from -1 to 1. */
export function shadeColour(shade: number, dark: boolean): Rgb {
  const ramp = RAMPS[dark ? 'dark' : 'light'];
  const stops = [ramp.zero, ...(shade < 0 ? ramp.cool : ramp.warm)];
  const along = 2 * Math.abs(shade);
  const from = Math.min(1, Math.floor(along));
  return stops[from].map((part, at) => Math.round(part + (stops[from + 1][at] - part) * (along - from))) as Rgb;
}

export const colourOf = (tone: Special | number, dark: boolean): Rgb =>
  typeof tone === 'number' ? shadeColour(tone, dark) : ((dark ? tone.dark : null) ?? tone.light);

export class Scale {
  readonly low: number = 0;
  readonly high: number = 0;
  /** Whether there are values past each end. */
  readonly clipped: [boolean, boolean];
  readonly isEmpty: boolean;

  constructor(
    numbers: number[],
    private readonly ofErrors: boolean,
  ) {
    const finite = numbers.filter(isFinite);
    const sizes = Float64Array.from(finite.filter(Boolean), Math.abs).sort();
    const reach = sizes.find((size, at) => at >= sizes.length / 8 && sizes[at + 1] > GAP * size) ?? Infinity;
    const within = finite.filter(value => Math.abs(value) <= reach);
    const low = within.reduce((least, value) => Math.min(least, value), Infinity);
    const high = within.reduce((most, value) => Math.max(most, value), -Infinity);
    const most = Math.max(-low, high);
    this.isEmpty = !within.length;
    if (!this.isEmpty) [this.low, this.high] = ofErrors || (low < 0 && high > 0) ? [-most, most] : [low, high];
    this.clipped = [finite.some(value => value < this.low), finite.some(value => value > this.high)];
  }

  shade(value: number): number {
    const { low, high } = this;
    if (value < low || value > high) return value && Math.sign(value);
    if (this.ofErrors)
      return Math.sign(value) * (FAINTEST_ERROR + ((1 - FAINTEST_ERROR) * Math.abs(value)) / high) || 0;
    if (low === high) return Math.sign(value) / 2;
    if (low < 0 && high > 0) return value / high;
    return clamp((value - (low < 0 ? high : low)) / (high - low), -1, 1);
  }
}

/** One quantity of a write, as a shade or a special mark for each element. */
export interface HeatMap {
  quantity: Quantity;
  scale: Scale;
  at: (element: number) => Exact | undefined;
  /** Null for an element that the report did not keep. */
  tone: (element: number) => Special | number | null;
}

/** The value and the expected value share a scale. */
export function heatMaps(values: Values): HeatMap[] {
  const written = range(values.count, values.first).filter(element => !values.isUnwritten(element));
  const expected = values.isCompared ? range(values.count, values.first).map(at => Number(values.expected(at))) : [];
  const shared = new Scale(written.map(element => Number(values.value(element))).concat(expected), false);
  const map = (quantity: Quantity, scale: Scale, at: HeatMap['at']): HeatMap => ({
    quantity,
    scale,
    at,
    tone(element) {
      const exact = at(element);
      if (exact === undefined) return null;
      if (quantity !== 'Expected' && values.isUnwritten(element)) return BLANK;
      if (quantity === 'Difference' && !values.isWrong(element)) return 0;
      const value = Number(exact);
      return isFinite(value) ? scale.shade(value) : isNaN(value) ? NAN : value > 0 ? ABOVE : BELOW;
    },
  });
  const own = map('Value', shared, element => values.value(element));
  if (!values.isCompared) return [own];
  const errors = written.filter(element => values.isWrong(element)).map(element => Number(values.difference(element)));
  return [
    own,
    map('Expected', shared, element => values.expected(element)),
    map('Difference', new Scale(errors, true), element => values.difference(element)),
  ];
}
