"""Where a tile lies in tensor memory, and which threads hold it in registers.

A row lies along one of the 128 lanes, and each warp of a warp group reaches only its own 32. Rows that are a multiple
of 128 fill the lanes. Otherwise each 64 rows take 16 lanes of every warp, as the instruction with M = 64 has them.
"""

from __future__ import annotations

import math

from ... import ir
from ...layout.algebra import REGISTER, REPLICA, THREAD, Digit, Layout

LANES = 128
_LANE_DIGITS = {128: ((1, 128, 1),), 64: ((1, 16, 1), (16, 4, 32))}  # A step, a size and a stride.


def per_word(tile: ir.Buffer) -> int:
    return 32 // ir.dtypes.bits(ir.dtype_of(tile))


def row_unit(tile: ir.Buffer) -> int:
    """The rows that lie in the same columns."""
    return math.gcd(LANES, ir.static_shape(tile)[-2])


def tile_layout(tile: ir.Buffer, accumulates: bool) -> Layout:
    """Narrow elements share a column, except in an accumulator."""
    shape, packed = ir.static_shape(tile), per_word(tile)
    row, unit, stride = len(shape) - 2, row_unit(tile), packed if accumulates else 1
    digits = [Digit(row, step, size, THREAD, lanes) for step, size, lanes in _LANE_DIGITS[unit]]
    digits.append(Digit(row + 1, 1, shape[-1], REGISTER, stride))
    pitch = -(-shape[-1] * stride // packed) * packed
    for dim in reversed(range(row + 1)):
        step = unit if dim == row else 1
        digits.append(Digit(dim, step, shape[dim] // step, REGISTER, pitch))
        pitch *= shape[dim] // step
    return Layout.of(shape, digits)


def is_spread(tile: ir.Buffer, layout: Layout) -> bool:
    """Whether each of its narrow elements has a column to itself."""
    return layout != tile_layout(tile, False)


def matrix_shape(region: ir.Region, facts: ir.Facts, multiple: int) -> tuple[int, int]:
    """The rows and columns of a slice. Its columns must start on a `multiple`."""
    tile, unit = region.source, row_unit(region.source)
    *leading, rows, columns = (ir.as_int(extent) or 0 for extent in ir.extents(region))
    if not rows * columns or any(size != 1 for size in leading):
        raise ir.error(
            f"this needs one matrix of `{tile.name}`, of constant size", f"slice it, as in {tile.name}[stage, :, :]"
        )
    first_row, first_column = (facts.index(start).multiple for start in ir.starts(region)[-2:])
    if rows % unit or first_row % unit or first_column % multiple:
        raise ir.error(
            f"a slice of `{tile.name}` must take whole groups of {unit} rows, and start on a multiple of {multiple} "
            "columns",
            "slice a fragment instead",
        )
    return rows, columns


def fragment_layout(region: ir.Region, facts: ir.Facts) -> Layout:
    """Each thread has a run of a row. Warp groups divide the rows if they can, then the columns, and else repeat."""
    tile, (first, threads) = region.source, facts.group
    if first % LANES or threads % LANES:
        raise ir.error(
            f"it takes whole warp groups to reach `{tile.name}`, and this has threads {first} to {first + threads - 1}",
            "run it on a multiple of 128 threads that starts at one, as under `if tx < 128`",
        )
    (rows, columns), unit = matrix_shape(region, facts, per_word(tile)), row_unit(tile)
    halves = LANES // unit
    if columns % (halves * per_word(tile)):
        message = f"a copy of `{tile.name}` moves a multiple of {halves * per_word(tile)} columns, not {columns}"
        raise ir.error(message, "widen the tile")
    down = math.gcd(threads // LANES, rows // unit)
    across = math.gcd(threads // LANES // down, columns // (halves * per_word(tile)))
    run = columns // (halves * across)
    digits = [Digit(0, step, size, THREAD, lanes) for step, size, lanes in _LANE_DIGITS[unit]]
    digits += [Digit(0, unit, down, THREAD, LANES), Digit(0, unit * down, rows // (unit * down), REGISTER, run)]
    digits += [Digit(1, 1, run, REGISTER, 1), Digit(1, run, halves, THREAD, 16)]
    digits += [Digit(1, run * halves, across, THREAD, LANES * down)]
    return Layout.of((rows, columns), digits).repeated(REPLICA, threads // (LANES * down * across), THREAD)
