/** A vector is drawn in rows of this many elements. */
const VECTOR_ROW = 32;

/** A tile as a grid. Elements are numbered in row-major order, and leading dimensions are folded into rows. */
export class Cells {
  readonly size: number;
  readonly columns: number;
  readonly rows: number;
  /** The shape without its extents of 1. */
  readonly extents: number[];

  constructor(readonly shape: number[]) {
    this.size = shape.reduce((product, extent) => product * extent, 1);
    const extents = (this.extents = shape.filter(extent => extent > 1));
    this.columns = Math.max(1, extents.length > 1 ? extents[extents.length - 1] : Math.min(this.size, VECTOR_ROW));
    this.rows = Math.ceil(this.size / this.columns);
  }

  index(element: number): number[] {
    const index: number[] = [];
    for (const extent of [...this.shape].reverse()) {
      index.unshift(element % extent);
      element = Math.floor(element / extent);
    }
    return index;
  }

  /** The number that an index along an axis goes by. */
  label(_axis: number, at: number): number {
    return at;
  }

  /** For the rulers. A vector's rows are named by their first element, and its columns count from that. */
  ruler(side: 'row' | 'column', at: number): string {
    if (side === 'column' && this.extents.length < 2) return String(at);
    const index = this.index(side === 'row' ? at * this.columns : at);
    const labels = index.flatMap((each, axis) => (this.shape[axis] > 1 ? [this.label(axis, each)] : []));
    return String(side === 'column' ? labels.slice(-1) : labels.length > 1 ? labels.slice(0, -1) : labels);
  }
}
