"""Access relations: which thread reaches which element, for telling that two accesses need no barrier.

Each index splits into a part that is tabulated over the threads and the short loops, and a rest of which only a
divisor is known. With `tile[k * 512 + tx * 4 + e]` the position modulo 512 names the thread, whatever `k` is.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import ir
from ...layout.algebra import REGISTER, Layout

_SHORT = 64  # The longest loop that is tabulated.
_MOST_ENTRIES = 2**17
_MOST_COMPARED = 2**22  # Entries in all, which bounds the time for a kernel of very many accesses.
_MOST_NAMES = 32  # In an index whose bindings are written out.


@dataclass(frozen=True)
class AccessRelation:
    """One access. Equal ones reach the same elements from the same threads."""

    group: tuple[int, int]
    layout: Layout | None  #: Of the parallel loop around it.
    key: tuple[Any, ...]
    periods: tuple[int, ...]  #: For each axis, a divisor of the rest; 0 if there is none.
    parts: list[ir.Index] = field(compare=False)
    thread: ir.Var = field(compare=False)
    indices: tuple[ir.Var, ...] = field(compare=False)
    extents: dict[ir.Var, int] = field(compare=False)

    @functools.cached_property
    def table(self) -> list[Any] | None:
        """Flat arrays: the thread, then its position along each axis. Few accesses need them."""
        first, count = self.group
        shape = count, self.layout.extent(REGISTER) if self.layout else 1, *self.extents.values()
        thread, register, *steps = np.indices(shape, sparse=True)
        values = {self.thread: thread + first, **dict(zip(self.extents, steps, strict=True))}
        runs = np.ones(shape, bool)
        if layout := self.layout:
            for name, index, size in zip(self.indices, layout.index(thread, register), layout.shape, strict=True):
                values[name], runs = index, runs & (index < size)
        try:
            columns = [thread + first, *(ir.tabulate(part.expr("int64"), values) for part in self.parts)]
        except KeyError:
            return None
        return [np.broadcast_to(column, shape)[runs] for column in columns]


class Ownership:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.thread = kernel.thread
        self.values: dict[ir.Var, ir.Expr] = {}
        self.loops: dict[ir.Var, int] = {}  #: The loops' variables, numbered from the outside in.
        self._budget = _MOST_COMPARED
        self._answers: dict[tuple[AccessRelation, AccessRelation], bool] = {}
        for stmt in ir.walk(kernel.body):
            if type(stmt) is ir.For:
                self.loops.setdefault(stmt.loop_var, len(self.loops))
            elif type(stmt) is ir.Bind and ir.dtype_of(stmt.var) in ("int32", "int64") and ir.is_arithmetic(stmt.value):
                value = ir.substitute(stmt.value, self.values)
                if len(ir.find(value, ir.Var)) <= _MOST_NAMES:
                    self.values[stmt.var] = value

    def relation(self, starts: list[ir.Expr], facts: ir.Facts, loop: ir.ParallelLoop | None) -> AccessRelation | None:
        """None if the tables would be too large."""
        layout, indices = (loop.options.layout, loop.indices) if loop else (None, ())
        whole = [facts.exact(ir.substitute(start, self.values)) for start in starts]
        entries, extents = facts.group[1] * (layout.extent(REGISTER) if layout else 1), {}
        if entries > _MOST_ENTRIES:
            return None
        used = frozenset().union(*(index.variables for index in whole))
        for name in sorted(self.loops.keys() & (used - {*indices}), key=self.loops.__getitem__, reverse=True):
            steps = facts.index(name)
            if steps.low == 0 and steps.high < min(_SHORT, _MOST_ENTRIES // entries):
                extents[name] = int(steps.high) + 1
                entries *= extents[name]
        rests, parts = [], []
        for index in whole:
            rest, part = index.split(used - {self.thread, *indices, *extents})
            rests.append(rest.multiple)
            parts.append(part)
        key = (*map(hash, indices), *extents.values(), *(part.key for part in parts))
        return AccessRelation(facts.group, layout, key, tuple(rests), parts, self.thread, indices, extents)

    def are_private(self, a: AccessRelation, b: AccessRelation) -> bool:
        """Whether any element that both accesses reach is reached by one thread alone."""
        if (a, b) not in self._answers:
            if self._budget < 0 or a.table is None or b.table is None:
                return False
            self._budget -= len(a.table[0]) + len(b.table[0]) + 2048
            self._answers[a, b] = _agree(a, b)
        return self._answers[a, b]


def _agree(a: AccessRelation, b: AccessRelation) -> bool:
    assert a.table is not None and b.table is not None
    threads, *axes = map(np.concatenate, zip(a.table, b.table, strict=True))
    elements = np.zeros(len(threads), np.int64)
    for positions, period in zip(axes, map(math.gcd, a.periods, b.periods), strict=True):
        positions = positions % period if period else positions - positions.min()
        elements = elements * (int(positions.max()) + 1) + positions  # If this wraps, it only merges elements.
    _, firsts, numbers = np.unique(elements, return_index=True, return_inverse=True)
    split = len(a.table[0])
    contested = numbers[threads != threads[firsts][numbers]]
    return not np.any(np.isin(contested, numbers[:split]) & np.isin(contested, numbers[split:]))
