"""Bounds on integer expressions, which decide where the source can use a language's plain operators.

Signed integers wrap in the IR, but their overflow is undefined in C, and device compilers rely on that to make
addressing cheap. So arithmetic is written plainly where it cannot overflow, or where an index that overflowed would
fail its bounds check, and through unsigned integers everywhere else.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .. import ir
from ..ir import dtypes, intervals
from .signature import KernelInterface

RING = (ir.Add, ir.Sub, ir.Mul)


class Purpose(enum.IntEnum):
    """What a value is for. The greater, the more that it is trusted not to overflow."""

    DATA = 0
    GUARD = 1  #: One side of a comparison that decides a branch.
    OFFSET = 2  #: An offset into a tensor, which must be the one that its bounds check saw.
    INDEX = 3  #: Any other index, or a loop bound.


class ValueRange(NamedTuple):
    low: int
    high: int
    #: The bounds come from a type rather than from the program, so an overflow is possible but not expected.
    loose: bool = False
    #: More than a linear function of coordinates and run-time sizes.
    irregular: bool = False
    #: It depends on a load or a scalar argument, which may hold any value of its type.
    given: bool = False

    def fits(self, dtype: str) -> bool:
        low, high = dtypes.limits(dtype)
        return low <= self.low and self.high <= high


def anything(dtype: str) -> ValueRange:
    return ValueRange(*dtypes.limits(dtype), loose=dtypes.bits(dtype) >= 32, irregular=True, given=True)


class Ranges:
    """The bounds of the variables in scope, and of expressions over them."""

    def __init__(self, signature: KernelInterface) -> None:
        self._variables: dict[ir.Var, ValueRange] = {}
        self._memo: dict[ir.Expr, ValueRange] = {}
        for size in signature.sizes:
            self.set(size, ValueRange(0, dtypes.limits(ir.dtype_of(size))[1], loose=True))
        for stmt in signature.host:
            if type(stmt) is ir.Bind:
                self.set(stmt.var, self.of_value(stmt.value))
            elif type(stmt) is ir.For:
                self.set(stmt.loop_var, self.below(stmt.extent))
        kernel = signature.kernel
        self.set(kernel.thread, ValueRange(0, kernel.threads - 1))
        for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
            self.set(block, self.below(ir.expr(extent)))

    def set(self, name: ir.Var, bounds: ValueRange | None) -> ValueRange | None:
        """Give a variable new bounds, or none, and return those that it had."""
        self._memo.clear()
        old = self._variables.pop(name, None)
        if bounds is not None:
            self._variables[name] = bounds
        return old

    def below(self, extent: ir.Expr) -> ValueRange:
        """The range of a counter."""
        bounds = self.of(extent)
        return ValueRange(0, max(bounds.high - 1, 0), bounds.loose)

    def of_value(self, node: ir.Expr) -> ValueRange | None:
        return self.of(node) if dtypes.is_integral(ir.dtype_of(node)) else None

    def of(self, node: ir.Expr) -> ValueRange:
        """Bounds that hold even if the expression wraps."""
        bounds, dtype = self._unwrapped(node), ir.dtype_of(node)
        if bounds.fits(dtype):
            return bounds
        return anything(dtype)._replace(irregular=bounds.irregular or not bounds.loose, given=bounds.given)

    def is_plain(self, node: ir.Expr, use: Purpose) -> bool:
        """Whether a sum, difference or product may be left to signed arithmetic."""
        bounds = self._unwrapped(node)
        if bounds.fits(ir.dtype_of(node)):
            return True
        if use is Purpose.OFFSET and self.may_come_round(node):
            return False
        return bounds.loose and (use >= Purpose.OFFSET or (use is Purpose.GUARD and not bounds.irregular))

    def may_come_round(self, node: ir.Expr) -> bool:
        """Whether given values could overflow all the way to a valid index. A modest term added to one cannot."""
        a, b = (bounds.given and bounds.loose for bounds in (self.of(node.a), self.of(node.b)))
        return ir.dtype_of(node) == "int32" and ((a or b) if type(node) is ir.Mul else (a and b))

    def _unwrapped(self, node: ir.Expr) -> ValueRange:
        kind = type(node)
        if kind is ir.IntImm:
            value = int(node.value)
            value = value if value >= 0 else dtypes.wrap(value, ir.dtype_of(node))
            return ValueRange(value, value)
        if kind is ir.Var:
            return self._variables.get(node) or anything(ir.dtype_of(node))
        bounds = self._memo.get(node)
        if bounds is None:
            bounds = self._memo[node] = self._compute(node) or anything(ir.dtype_of(node))
        return bounds

    def _compute(self, node: ir.Expr) -> ValueRange | None:
        kind = type(node)
        if kind not in ir.BINARY or ir.dtype_of(node) == "bool":
            if not (arms := [self.of(arm) for arm in intervals.arms(node)]):
                return None
            lows, highs, *flags = zip(*arms, strict=True)
            return ValueRange(min(lows), max(highs), *map(any, flags))
        a, b = self.of(node.a), self.of(node.b)
        if (ends := intervals.binary(kind, a[:2], b[:2])) is None:
            return None
        strided = any(each.low == each.high and abs(each.low) < intervals.HASH_IN_A_GUARD for each in (a, b))
        irregular = a.irregular or b.irregular or (kind is ir.Mul and not strided)
        if kind in (ir.FloorMod, ir.BitwiseAnd) and not b.loose:  # The mask alone bounds it.
            return ValueRange(*ends, irregular=irregular)
        return ValueRange(*ends, a.loose or b.loose, irregular, a.given or b.given)
