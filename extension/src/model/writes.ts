/** The writes of tiles that a report keeps: their values, and the steps between them. */
import { UNWRITTEN, WRONG, type ArrayData, type IndexData, type TilesData, type WriteData } from '../report';
import { Cells } from './cells';
import { gunzip } from './packing';

const TYPES = {
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  uint8: Uint8Array,
};

export type Exact = number | bigint;

async function decode({ type, gzip }: ArrayData): Promise<ArrayLike<Exact>> {
  const planes = new Uint8Array(await gunzip(gzip).arrayBuffer());
  const width = TYPES[type].BYTES_PER_ELEMENT;
  const count = planes.length / width;
  return new TYPES[type](planes.map((_, at) => planes[(at % width) * count + Math.floor(at / width)]).buffer);
}

/** The numbers of one write. An element that the report did not keep has none. */
export class Values extends Cells {
  readonly first: number;
  readonly count: number;

  constructor(
    readonly write: WriteData,
    private readonly positions: ArrayLike<Exact>[] = [],
    private readonly values: ArrayLike<Exact> = [],
    private readonly marks: ArrayLike<Exact> = [],
    private readonly expectations?: ArrayLike<Exact>,
  ) {
    super(write.shape);
    this.first = write.values?.first ?? 0;
    this.count = values.length;
  }

  get isCompared(): boolean {
    return Boolean(this.expectations);
  }

  /** As the user would index it: a part of a tensor goes by the tensor's indices. */
  place(element: number): string {
    const index = this.index(element).map((at, axis) => this.positions[axis]?.[at] ?? at);
    return index.length ? `[${index.join(', ')}]` : '';
  }

  override label(axis: number, at: number): number {
    return Number(this.positions[axis]?.[at] ?? at);
  }

  value(element: number): Exact | undefined {
    return this.values[element - this.first];
  }

  expected(element: number): Exact | undefined {
    return this.expectations?.[element - this.first];
  }

  difference(element: number): Exact | undefined {
    const [value, expected] = [this.value(element), this.expected(element)];
    if (value === undefined || expected === undefined) return undefined;
    if (typeof value === 'bigint' && typeof expected === 'bigint') return value - expected;
    return Object.is(value, expected) ? 0 : Number(value) - Number(expected);
  }

  isWrong(element: number): boolean {
    return Boolean(Number(this.marks[element - this.first]) & WRONG);
  }

  isUnwritten(element: number): boolean {
    return Boolean(Number(this.marks[element - this.first]) & UNWRITTEN);
  }

  /** The element to look at first: the most wrong, or else the first NaN, or else the first infinity. */
  worst(): number {
    let [worst, most] = [this.first, 0];
    for (let element = this.first; element < this.first + this.count; element++) {
      const value = Number(this.value(element));
      const size = this.isWrong(element)
        ? Math.abs(Number(this.difference(element))) || Infinity
        : Number(!this.write.wrong && !this.isUnwritten(element)) * (isNaN(value) ? 2 : Number(!isFinite(value)));
      if (size > most) [worst, most] = [element, size];
    }
    return worst;
  }
}

export async function loadValues({ arrays }: TilesData, write: WriteData): Promise<Values> {
  if (!write.values) return new Values(write);
  const { value, marks, expected, positions } = write.values;
  const load = (wanted: number[]): Promise<ArrayLike<Exact>[]> => Promise.all(wanted.map(at => decode(arrays[at])));
  const parts = await load(expected === null ? [value, marks] : [value, marks, expected]);
  return new Values(write, await load(positions), ...parts);
}

/** With enough digits to tell it from its neighbours in the dtype. */
export function spell(value: Exact, dtype: string): string {
  if (typeof value === 'bigint' || dtype === 'float64' || !dtype.includes('float')) {
    return String(value).replace('Infinity', '∞');
  }
  const rounded = (digits: number): number => Number(value.toPrecision(digits));
  const digits = dtype === 'float32' ? ([6, 7, 8].find(each => Math.fround(rounded(each)) === value) ?? 9) : 5;
  const isExtreme = value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e9);
  return (isExtreme ? rounded(digits).toExponential() : String(rounded(digits))).replace('Infinity', '∞');
}

export const spellIndices = (indices: IndexData[]): string =>
  indices.map(({ name, value }) => `${name}=${value}`).join(' ');

export type Stride = 'line' | 'iteration' | 'block' | 'wrong';

/** Where each key leads from one write. */
export class Walk {
  readonly block: WriteData[];
  private readonly blocks = new Map<string, WriteData[]>();

  constructor(
    private readonly writes: WriteData[],
    private readonly from: WriteData,
  ) {
    for (const write of writes) {
      const key = spellIndices(write.block);
      (this.blocks.get(key) ?? this.blocks.set(key, []).get(key))?.push(write);
    }
    this.block = this.blocks.get(spellIndices(from.block)) ?? [];
  }

  step(stride: Stride, by: 1 | -1): WriteData | undefined {
    const { from, block, writes } = this;
    const isRepeat = (write: WriteData): boolean => write.name === from.name && write.line === from.line;
    if (stride === 'block') {
      const blocks = [...this.blocks.values()];
      const next = blocks[blocks.indexOf(block) + by];
      return next && (this.nearest(isRepeat, next) ?? next[0]);
    }
    const isStop = { line: () => true, iteration: isRepeat, wrong: (write: WriteData) => Boolean(write.wrong) }[stride];
    const stops = (stride === 'wrong' ? writes : block).filter(write => write === from || isStop(write));
    return stops[stops.indexOf(from) + by];
  }

  /** Of the writes that pass a test, one of this iteration if there is one, and else the closest. */
  nearest(test: (write: WriteData) => boolean, among = this.block): WriteData | undefined {
    const [here, loops] = [this.block.indexOf(this.from), spellIndices(this.from.loops)];
    const distances = among.map((write, at) =>
      test(write) ? Math.abs(at - here) + (spellIndices(write.loops) === loops ? 0 : among.length) : Infinity,
    );
    const least = Math.min(...distances);
    if (least < Infinity) return among[distances.indexOf(least)];
    return among === this.block ? this.writes.find(test) : undefined;
  }
}
