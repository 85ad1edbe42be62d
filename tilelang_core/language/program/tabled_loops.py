"""A parallel loop whose layout has no digits: each thread looks its iterations up in a table of constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ... import ir
from ...layout.algebra import THREAD, Digit, Layout
from ...layout.annotations import Fragment
from ...layout.fit import complete

_MOST_ENTRIES = 8192


def by_table(layout: Fragment, threads: int) -> tuple[list[ir.Var], Layout, ir.Expr] | None:
    """The indices and layout of a loop over threads and their turns, and the row-major number of each one's iteration.

    A thread with fewer iterations than others gets a number past the last.
    None if the layout has copies or is too large.
    """
    owned, count = layout.elements_by_thread(), math.prod(layout.shape)
    turns = max(map(len, owned))
    if layout.replicate_size > 1 or len(owned) > threads or threads * turns > _MOST_ENTRIES:
        return None
    table = np.full((turns, threads), count)
    for thread, numbers in enumerate(owned):
        table[: len(numbers), thread] = numbers
    owner, turn = ir.var("owner"), ir.var("turn")
    digits = complete((threads, turns), [Digit(0, 1, threads, THREAD, 1)])
    assert digits is not None
    return [owner, turn], digits, _looked_up(table.ravel().tolist(), ir.add(ir.mul(turn, threads), owner))


def _looked_up(values: Sequence[int], position: ir.Expr) -> ir.Expr:
    """`values[position]`, from a binary search among words that hold several values each."""
    bits = max(values).bit_length() or 1
    each = 63 // bits
    words = [
        sum(value << bits * place for place, value in enumerate(values[first : first + each]))
        for first in range(0, len(values), each)
    ]

    def search(low: int, high: int) -> ir.Expr:
        if high - low == 1:
            return ir.const(words[low], "int64")
        middle = (low + high) // 2
        return ir.if_then_else(ir.lt(position, middle * each), search(low, middle), search(middle, high))

    shifted = ir.binary(ir.RShift, search(0, len(words)), ir.mul(ir.floormod(position, each), bits))
    return ir.binary(ir.BitwiseAnd, ir.cast(shifted, "int32"), 2**bits - 1)
