"""Interval arithmetic: the bounds of each operator's result on unbounded integers, from those of its operands.

Every bounds analysis uses these rules. They differ in what they do when a result may not fit its dtype: `Facts` leaves
the expression whole, the emitters (`targets/ranges.py`) make it wrap, and the tracer lets it grow.
"""

from __future__ import annotations

import math
from typing import Any

from .. import scalars as dtypes
from . import nodes as n
from . import ops
from .registry import op_of

#: The least and the greatest value. Either may be infinite.
Interval = tuple[Any, Any]
#: From these on, a constant factor is taken for a hash's, which is meant to wrap. `Facts` would lose the bounds of real
#: strides with the smaller one; the emitters lose only a cheaper comparison, so they suspect a hash sooner.
HASH_IN_AN_INDEX, HASH_IN_A_GUARD = 2**24, 2**20


def floor(value: float, divisor: int) -> float:
    return value if math.isinf(value) else value // divisor


def bitwise(a: Interval, b: Interval) -> Interval:
    """Of `|` and `^`, on operands that are not negative."""
    return 0, 2 ** int(max(a[1], b[1])).bit_length() - 1


def ordered(kind: type, a: Interval, b: Interval) -> Interval:
    """Of `+`, `-`, `*`, `min` and `max`, which always have bounds."""
    if kind is n.Mul:
        corners = [x * y if x and y else 0 for x in a for y in b]  # Zero times infinity is zero here.
        return min(corners), max(corners)
    if kind in (n.Add, n.Sub):
        return (a[0] + b[0], a[1] + b[1]) if kind is n.Add else (a[0] - b[1], a[1] - b[0])
    pick = min if kind is n.Min else max
    return pick(a[0], b[0]), pick(a[1], b[1])


def binary(kind: type, a: Interval, b: Interval, coarse: bool = False) -> Interval | None:
    """Of any operator, if they are easily known.

    With `coarse`, one operand of a quotient, remainder or mask gives the bound and the other only its sign. That needs
    no arithmetic on the infinite bounds of run-time sizes.
    """
    if kind in (n.Add, n.Sub, n.Mul, n.Min, n.Max):
        return ordered(kind, a, b)
    natural = a[0] >= 0 and b[0] >= 0
    if kind is n.BitwiseAnd:
        masks = [high for low, high in ([b] if coarse else [a, b]) if low >= 0]
        return (0, min(masks)) if masks else None
    if kind in (n.BitwiseOr, n.BitwiseXor):
        return bitwise(a, b) if natural else None
    if b[0] < 0 or (kind in (n.Div, n.Mod) and not natural):
        return None
    if kind in (n.FloorMod, n.Mod):
        return 0, max(min(a[1], b[1] - 1) if natural and not coarse else b[1] - 1, 0)
    if kind in (n.FloorDiv, n.Div):
        if coarse:
            return (0, a[1]) if natural else None
        corners = [x // max(y, 1) for x in a for y in b]
    elif kind in (n.LShift, n.RShift) and b[1] < 64:
        corners = [x << y if kind is n.LShift else x >> y for x in a for y in b]
    else:
        return None
    return min(corners), max(corners)


def arms(node: Any) -> list[n.Expr]:
    """The operands of which an integer expression takes one as its value, if that fits its dtype."""
    kind, op = type(node), op_of(node)
    if kind is n.Select:
        return [node.true_value, node.false_value]
    if kind is n.Cast:
        return [node.value] if dtypes.is_integral(n.dtype_of(node.value)) else []
    return list(node.args)[1:] if op is ops.IF_THEN_ELSE else [node.args[0]] if op is ops.CHECKED else []
