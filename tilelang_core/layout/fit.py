"""Finding digits: from tables of a user's layout function, or by completing the digits of the thread."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .algebra import OFFSET, REGISTER, REPLICA, THREAD, Digit, Layout, Swizzle
from .shared import row_major, swizzled


def split(digits: Iterable[Digit]) -> list[Digit]:
    """The same digits with prime sizes."""
    pieces = []
    for digit in digits:
        scale, prime = 1, 2
        while scale < digit.size:
            while digit.size // scale % prime:
                prime += 1
            pieces.append(Digit(digit.dim, digit.step * scale, prime, digit.axis, digit.stride * scale))
            scale *= prime
    return pieces


def complete(shape: Sequence[int], threads: Iterable[Digit], fastest: int | None = None) -> Layout | None:
    """Put in registers what these thread digits leave, the `fastest` dimension first. None if the digits clash."""
    digits = list(threads)
    stride = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (dim != fastest, -dim)):
        reached = 1
        used = sorted((digit.step, digit.size) for digit in digits if digit.dim == dim)
        top = used[-1][0] * used[-1][1] if used else 1
        for step, size in [*used, (top * -(-shape[dim] // top), 1)]:
            if step % reached:
                return None
            digits.append(Digit(dim, reached, step // reached, REGISTER, stride))
            stride *= step // reached
            reached = step * size
    return Layout.of(shape, digits)


def _digits_of(line: np.ndarray[Any, Any], dim: int, axis: str) -> list[Digit]:
    """Read a mixed-radix number off the values along one dimension. A digit ends where its stride stops holding."""
    digits, step = [], 1
    while step < len(line):
        samples = line[::step] - line[0]
        broken = np.flatnonzero(samples != samples[1] * np.arange(len(samples)))
        size = int(broken[0]) if len(broken) else len(samples)
        digits.append(Digit(dim, step, size, axis, int(samples[1])))
        step *= size
    return digits


def _fit(table: np.ndarray[Any, Any], axis: str) -> list[Digit] | None:
    """Digits that reproduce a table; those with stride 0 do not affect it."""
    lines = [table[tuple(slice(None) if d == dim else 0 for d in range(table.ndim))] for dim in range(table.ndim)]
    digits = [digit for dim, line in enumerate(lines) for digit in _digits_of(line, dim, axis)]
    index = np.indices(table.shape, sparse=True)
    rebuilt = sum(index[digit.dim] // digit.step % digit.size * digit.stride for digit in digits)
    return digits if all(digit.stride >= 0 for digit in digits) and np.all(rebuilt == table) else None


def fit_fragment(shape: Sequence[int], thread_table: Any) -> Layout | None:
    """The layout whose threads are these: a table over `shape` and, last, the replicas.

    No program can tell which register holds an element, so the registers are ours to number.
    """
    table = np.asarray(thread_table, np.int64)
    digits = _fit(np.broadcast_to(table, (*shape, table.shape[-1])), THREAD)
    if digits is None:
        return None
    used = [d._replace(dim=REPLICA) if d.dim == len(shape) else d for d in digits if d.stride]
    reached = 1
    for digit in sorted(used, key=lambda digit: digit.stride):
        if digit.stride % reached:
            return None
        used.append(Digit(REPLICA, 1, digit.stride // reached, THREAD, reached))
        reached = digit.stride * digit.size
    return complete(shape, used)


def fit_shared(shape: Sequence[int], offset_table: Any) -> Layout | None:
    """The layout with these offsets: any order and padding of digits, or a swizzle."""
    table = np.broadcast_to(np.asarray(offset_table, np.int64), shape)
    if len(np.unique(table)) < math.prod(shape):
        return None
    if (digits := _fit(table, OFFSET)) is not None:
        return Layout.of(shape, digits)
    index = np.indices(shape, sparse=True)
    for bits in (16, 32, 8, 64):
        for width in (128, 64, 32):
            if len(shape) > 1 and shape[-1] * bits % (8 * width) == 0:
                layout = swizzled(shape, bits, width)
                if np.all(layout.position(OFFSET, list(index)) == table):
                    return layout
    return _fit_xor(shape, table)


def _fit_xor(shape: Sequence[int], table: np.ndarray[Any, Any]) -> Layout | None:
    """A row-major tile under one XOR: the first offset that moves, and how far, give its period and unit."""
    plain = np.arange(table.size)
    moves = table.ravel() ^ plain
    first = int(np.flatnonzero(moves)[0])
    unit = int(moves[first])
    if unit <= 0 or first < unit:
        return None
    swizzle = Swizzle(unit, int(moves.max()) // unit + 1, first // unit)
    fits = np.all(swizzle.apply(plain) == table.ravel()) and table.max() < table.size
    return Layout.of(shape, row_major(shape).digits, swizzle) if fits else None
