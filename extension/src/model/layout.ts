/** Works out from a layout's digits where each element lives, as `tilelang_core.layout.algebra` defines it. */
import type { DigitData, LayoutData, LayoutChoiceData } from '../report';
import { Cells } from './cells';

const REPLICA = -1;
export const BANKS = 32;
const BANK_BITS = 32;
const COLUMN_BITS = 32;

export type Property = 'thread' | 'warp' | 'lane' | 'register' | 'bank' | 'offset' | 'column';

export class Tile extends Cells {
  readonly shared: boolean;
  /** It is in tensor memory, whose lanes take the place of threads. */
  readonly tmem: boolean;
  private readonly layout: LayoutData;
  private readonly tables: Partial<Record<Property, Int32Array>> = {};

  constructor(
    readonly choice: LayoutChoiceData,
    readonly warpSize: number,
  ) {
    super(choice.layout.shape);
    this.layout = choice.layout;
    this.shared = choice.kind === 'shared';
    this.tmem = choice.kind === 'tmem';
  }

  private digits(axis: DigitData['axis']): DigitData[] {
    return this.layout.digits.filter(digit => digit.axis === axis);
  }

  private get replicas(): DigitData[] {
    return this.layout.digits.filter(digit => digit.dim === REPLICA);
  }

  private table(axis: DigitData['axis']): Int32Array {
    const { shape, swizzle } = this.layout;
    const table = new Int32Array(this.size);
    for (const { dim, step, size, stride } of this.digits(axis)) {
      if (dim === REPLICA) continue;
      const inner = shape.slice(dim + 1).reduce((product, extent) => product * extent, 1);
      for (let element = 0; element < this.size; element++) {
        const index = Math.floor(element / inner) % shape[dim];
        table[element] += (Math.floor(index / step) % size) * stride;
      }
    }
    if (axis !== 'offset' || !swizzle) return table;
    const { unit, ways, period } = swizzle;
    return table.map(offset => {
      const chunk = Math.floor(offset / unit);
      const place = chunk % ways;
      return offset + ((place ^ (Math.floor(chunk / period) % ways)) - place) * unit;
    });
  }

  /** How many threads, registers of a thread, or elements of shared memory the layout takes. */
  extent(axis: DigitData['axis']): number {
    return this.digits(axis).reduce((sum, digit) => sum + (digit.size - 1) * digit.stride, 1);
  }

  /** The shape that the digits cover, which is larger than the tile's when it is padded. */
  get covered(): number[] {
    const { shape, digits } = this.layout;
    return shape.map((_, dim) => digits.reduce((product, digit) => product * (digit.dim === dim ? digit.size : 1), 1));
  }

  get copies(): number {
    return this.replicas.reduce((product, digit) => product * digit.size, 1);
  }

  get bits(): number {
    return this.choice.bits ?? BANK_BITS;
  }

  /** The columns of tensor memory that it takes. */
  get width(): number {
    return Math.ceil((this.extent('register') * this.bits) / COLUMN_BITS);
  }

  /** A property of every element. Of a replicated one it tells of the first thread that holds it. */
  values(property: Property): Int32Array {
    return (this.tables[property] ??= this.compute(property));
  }

  get(property: Property, element: number): number {
    return this.values(property)[element];
  }

  private compute(property: Property): Int32Array {
    const { warpSize, bits } = this;
    switch (property) {
      case 'warp':
        return this.values('thread').map(thread => Math.floor(thread / warpSize));
      case 'lane':
        return this.values('thread').map(thread => (this.tmem ? thread : thread % warpSize));
      case 'column':
        return this.values('register').map(element => Math.floor((element * bits) / COLUMN_BITS));
      case 'bank':
        return this.values('offset').map(offset => Math.floor((offset * bits) / BANK_BITS) % BANKS);
      default:
        return this.table(property);
    }
  }

  /** Every thread that holds an element. */
  holders(element: number): number[] {
    let threads = [this.get('thread', element)];
    for (const { size, stride } of this.replicas) {
      threads = threads.flatMap(thread => Array.from({ length: size }, (_, copy) => thread + copy * stride));
    }
    return threads.sort((first, second) => first - second);
  }

  /** For each element, 1 if it belongs to a thread, or in shared memory if it lies in a bank. */
  ownedBy(owner: number): Uint8Array {
    const copy = this.replicas.reduce((sum, { size, stride }) => sum + (Math.floor(owner / stride) % size) * stride, 0);
    const owners = this.values(this.shared ? 'bank' : 'thread');
    return new Uint8Array(this.size).map((_, element) => Number(owners[element] === owner - copy));
  }
}
