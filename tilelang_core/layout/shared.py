"""Layouts of shared tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .algebra import OFFSET, Digit, Layout, Swizzle


def row_major(shape: Sequence[int]) -> Layout:
    return Layout.of(
        shape, (Digit(dim, 1, size, OFFSET, math.prod(shape[dim + 1 :])) for dim, size in enumerate(shape))
    )


def swizzle_bytes(shape: Sequence[int], bits: int) -> int:
    """The widest of the hardware's swizzles (128, 64 or 32 bytes) that fits a tile, or 0."""
    if len(shape) < 2 or shape[-2] % 8:
        return 0
    return next((width for width in (128, 64, 32) if shape[-1] * bits % (width * 8) == 0), 0)


def swizzled(shape: Sequence[int], bits: int, width: int | None = None) -> Layout:
    """The layout that TMA writes and WGMMA reads, free of bank conflicts along rows and columns.

    Each matrix is cut into panels `width` bytes wide, stored one after another. Within a panel the 16-byte chunks of
    a row are permuted by the row's number. A tile that no swizzle fits is row-major.
    """
    width = swizzle_bytes(shape, bits) if width is None else width
    if not width:
        return row_major(shape)
    panel, last = width * 8 // bits, len(shape) - 1
    rows, columns = shape[-2:]
    digits = [digit for digit in row_major(shape).digits if digit.dim < last - 1]
    digits += [
        Digit(last - 1, 1, rows, OFFSET, panel),
        Digit(last, 1, panel, OFFSET, 1),
        Digit(last, panel, columns // panel, OFFSET, rows * panel),
    ]
    return Layout.of(shape, digits, Swizzle(128 // bits, width // 16))


def for_transposing(shape: Sequence[int], bits: int) -> Layout:
    """Like `swizzled`, for threads that each take 16 bytes' worth of rows from one column.

    The rows are stored out of order, so that those of neighbouring threads differ in the bits that the swizzle uses.
    """
    layout, run, row = swizzled(shape, bits), 128 // bits, len(shape) - 2
    if not layout.swizzle or shape[row] % run:
        return layout
    panel, threads = layout.swizzle.unit * layout.swizzle.ways, math.gcd(8, shape[row] // run)
    digits = [digit for digit in layout.digits if digit.dim != row]
    digits += [
        Digit(row, run, threads, OFFSET, panel),
        Digit(row, 1, run, OFFSET, threads * panel),
        Digit(row, threads * run, shape[row] // (threads * run), OFFSET, threads * run * panel),
    ]
    return Layout.of(shape, digits, layout.swizzle)
