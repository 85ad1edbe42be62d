"""Whether code outside `T.Parallel` has each thread touch only its own part of a fragment, which needs no conversion.

With a layout that gives row `i` to thread `i`, `x[tx, 0]` is one of the thread's registers and `x[tx + 1, 0]` is not.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from ... import ir
from ...layout.algebra import REGISTER, THREAD, Layout
from ..analysis.fragment_owners import Group

_MOST_STEPS = 64  # Of the loops in one index. Longer ones may stay rolled, and registers cannot be indexed.
_MOST_NAMES = 32  # In an index that is written out.


class OwnElements:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel

    @functools.cached_property
    def _formulas(self) -> dict[ir.Var, ir.Expr]:
        found: dict[ir.Var, ir.Expr] = {}
        for bind in ir.find(self.kernel.body, ir.Bind):
            if (
                ir.is_arithmetic(bind.value)
                and len(ir.find(value := ir.substitute(bind.value, found), ir.Var)) <= _MOST_NAMES
            ):
                found[bind.var] = value
        return found

    @functools.cached_property
    def _extents(self) -> dict[ir.Var, int]:
        loops = (loop for loop in ir.find(self.kernel.body, ir.For) if not ir.attrs(loop).rolled)
        return {loop.loop_var: extent for loop in loops if (extent := ir.as_int(loop.extent) or 0) > 0}

    def include(self, access: ir.Access, layout: Layout, group: Group) -> bool:
        """Whether every thread of a group finds the element in the same register; if it writes, as its only holder."""
        if access.op is not None or (access.writes and layout.replicas):
            return False
        indices = ir.substitute(access.starts, self._formulas)
        counters = [name for name in ir.variables(indices) if name in self._extents]
        extents = [self._extents[name] for name in counters]
        if math.prod(extents) > _MOST_STEPS:
            return False
        thread, *steps = np.indices((group[1], *extents))
        known = {self.kernel.thread: thread + group[0], **dict(zip(counters, steps, strict=True))}
        try:
            element = [np.broadcast_to(ir.tabulate(index, known), thread.shape).astype("int64") for index in indices]
        except KeyError:
            return False
        if not all(np.all((index >= 0) & (index < size)) for index, size in zip(element, layout.shape, strict=True)):
            return False
        register = np.broadcast_to(layout.position(REGISTER, element), thread.shape)
        holder = layout.position(THREAD, element) + layout.replica(thread)
        return bool(np.all(holder == thread) and np.all(register == register[0]))
