"""The statements of a program as it was written, with how often each repeats and how far its variables range."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ... import ir
from ..compiling.compiled import CompiledKernel

_ASSUMED_REPEATS = 256  # Of a loop whose length the data decides.


class Flow:
    """`numbers` has the run-time sizes and scalars that are known, by name."""

    def __init__(self, kernel: CompiledKernel, numbers: Mapping[str, Any]) -> None:
        func = self.func = kernel._func
        self.root = ir.Storage(func.body).of
        names = (name for name in (*func.params, *ir.symbols(func)) if not ir.is_buffer(name))
        self.known = {name: numbers[name.name] for name in names if isinstance(numbers.get(name.name), int)}
        self._first, self._last = dict(self.known), dict(self.known)
        self._serial: dict[ir.Var, int] = {}
        #: Each statement in order, and the iterations of the serial loops around it.
        self.statements: list[tuple[ir.Stmt, int]] = []
        self._visit(func.body, 1)

    def first(self, expr: ir.Expr) -> int | None:
        """An integer's value in the first iteration of every loop, if all that it loads is zero."""
        return _value(expr, self._first)

    def last(self, expr: ir.Expr) -> int | None:
        """The same in the last iteration."""
        return _value(expr, self._last)

    def spread(self, indices: Any) -> int:
        """Over how many elements the serial loops move these indices."""
        return math.prod(self._serial.get(name, 1) for name in ir.variables(list(indices)))

    def _visit(self, body: ir.Body, repeats: int) -> None:
        for stmt in ir.statements(body):
            self.statements.append((stmt, repeats))
            inside = repeats * (_ASSUMED_REPEATS if type(stmt) is ir.While else 1)
            if kernel := ir.Kernel.of(stmt):
                for index, extent in zip((*kernel.blocks, kernel.thread), (*kernel.grid, kernel.threads), strict=True):
                    self._count(index, ir.expr(extent))
            elif type(stmt) is ir.For:
                count = self._count(stmt.loop_var, stmt.extent)
                if stmt.kind != ir.ForKind.PARALLEL:
                    inside *= self._serial.setdefault(stmt.loop_var, count or _ASSUMED_REPEATS)
            elif type(stmt) is ir.Bind:
                for values in (self._first, self._last):
                    if (value := _value(stmt.value, values)) is not None:
                        values[stmt.var] = value
            for child in ir.blocks_of(stmt):
                self._visit(child, inside)

    def _count(self, index: ir.Var, extent: ir.Expr) -> int:
        count = max(self.first(extent) or 0, self.last(extent) or 0, 0)
        self._first[index], self._last[index] = 0, max(count - 1, 0)
        return count


def _value(expr: ir.Expr, values: Mapping[ir.Var, int]) -> int | None:
    if not ir.dtypes.is_integer(ir.dtype_of(expr)):
        return None
    try:
        return int(ir.tabulate(ir.replace(expr, ir.Load, lambda load: ir.const(0, ir.dtype_of(load))), values))
    except (KeyError, OverflowError, ValueError):
        return None


def is_choice(node: Any) -> bool:
    """Whether the first operand only chooses between the others."""
    return type(node) is ir.Select or ir.op_of(node) is ir.ops.IF_THEN_ELSE
