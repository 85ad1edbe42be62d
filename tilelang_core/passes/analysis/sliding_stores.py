"""Stores that slide in a loop by less than they cover, so that other threads store their elements again.

An example is `Out[t * 64 + thread] = t` with 128 threads.
"""

from __future__ import annotations

import math

from ... import ir


def rewritten_tensors(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Those with a store that may slide."""
    found, storage = set(), ir.Storage(kernel.body)
    loops = [each for each in ir.find(kernel.body, ir.For) if each.kind != ir.ForKind.PARALLEL]
    if kernel.options.persistent:  # Its outermost loop goes over the program's blocks.
        inner = set(ir.find([each.body for each in loops], ir.For))
        loops = [each for each in loops if each in inner]
    for loop in [*loops, *ir.find(kernel.body, ir.While)]:
        stores = [each for each in ir.accesses(loop.body) if each.scope == "global" and each.writes and not each.reads]
        if stores:
            found |= {store.buffer for store in filter(_Iteration(kernel, loop, storage).slides, stores)}
    return found


def scattering_lines(kernel: ir.Kernel) -> set[int | None]:
    """The lines of the stores that nothing orders with themselves, since they take their indices from data."""
    from_data, ordered = set(filter(ir.is_buffer, ir.variables(kernel.body))), rewritten_tensors(kernel)
    for stmt in ir.find(kernel.body, ir.Bind):
        if ir.variables(stmt.value) & from_data:
            from_data.add(stmt.var)
    return {
        ir.location(stmt.span)[1]
        for stmt in ir.walk(kernel.body)
        for access in ([] if ir.blocks_of(stmt) else ir.accesses(stmt))
        if access.scope == "global" and access.writes and access.buffer not in ordered
        if ir.variables(access.starts) & from_data
    }


def _names_an_index(stmt: ir.Bind) -> bool:
    return ir.dtype_of(stmt.var) in ("int32", "int64") and ir.is_arithmetic(stmt.value)


class _Iteration:
    """What changes from one iteration of a loop to the next, and what within one."""

    def __init__(self, kernel: ir.Kernel, loop: ir.Stmt, storage: ir.Storage) -> None:
        self.counter = {loop.loop_var} if type(loop) is ir.For else set()
        self.changing, self.facts = self.counter | storage.written(loop), ir.Facts().in_kernel(kernel)
        inner = ir.find(loop.body, ir.For)
        self.within = {kernel.thread, *(each.loop_var for each in inner)}
        self.parallel = {kernel.thread, *(each.loop_var for each in inner if each.kind == ir.ForKind.PARALLEL)}
        of_thread = {kernel.thread}
        for stmt in ir.find(kernel.body, ir.Bind):
            if ir.variables(stmt.value) & of_thread and _names_an_index(stmt):
                of_thread.add(stmt.var)
                self.facts.define(stmt.var, self.facts.index(stmt.value))
        for stmt in ir.walk(loop):
            if type(stmt) is ir.For:
                self.facts = self.facts.inside(stmt)
            if type(stmt) is not ir.Bind:
                continue
            if _names_an_index(stmt):
                self.facts.define(stmt.var, self.facts.index(stmt.value))
            if ir.variables(stmt.value) & self.changing:
                self.changing.add(stmt.var)

    def slides(self, store: ir.Access) -> bool:
        """Indices that each thread or parallel iteration takes from data are not followed."""
        starts, slides = list(map(self.facts.index, store.starts)), False
        if not store.extents and not any(start.variables & self.parallel for start in starts):
            return False
        for start, extent in zip(starts, store.extents or [ir.const(1)] * len(starts), strict=True):
            moving, rest = start.split(self.changing)
            spread, mixed = rest.split(self.within)[0], moving.split(self.parallel)[0]
            length = ir.as_int(extent) or math.inf
            reach = spread.high - spread.low + length
            is_steady = all(atom.kind is None and atom.variables == self.counter for atom in moving.terms)
            stays_in_gap = moving.high - moving.low + length <= spread.multiple and moving.multiple >= length
            if is_steady and (moving.multiple >= reach or stays_in_gap):
                return False
            wraps = bool(mixed.terms) and not any(map(ir.is_buffer, mixed.variables))
            slides |= wraps or 0 < moving.multiple < reach
        return slides
