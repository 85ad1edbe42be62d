"""Loop merging: a serial loop over a fragment's rows becomes one more dimension of the parallel loop inside it.

    for i in T.serial(16):                          ->   for i, j in T.Parallel(16, 256):
        for j in T.Parallel(256): x[i, j] = ...              x[i, j] = ...

As it is written every thread must hold part of every row, and a reduction must then combine across the whole block.
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ..building import allocations
from ..driver import Compilation, kernel_pass


@kernel_pass
def merge_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Makes a serial loop around a parallel one parallel too, so that rows can go to different threads."""
    storage, pinned = ir.Storage(kernel.body), allocations.layouts(kernel.body, "fragment")

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.For or not ir.as_int(stmt.extent) or ir.attrs(stmt).stages:
            return None
        if ir.is_collective(stmt):
            return stmt
        inner = ir.ParallelLoop.of(ir.rewrite(stmt.body, visit))
        if not inner or inner.options.layout:
            return None
        if not _is_independent(stmt.loop_var, inner, storage) or not storage.touched(stmt).isdisjoint(pinned):
            return None
        indices, extents = (stmt.loop_var, *inner.indices), (stmt.extent, *inner.extents)
        return dataclasses.replace(inner, indices=indices, extents=extents).stmt()

    if kernel.thread in ir.variables(kernel.body):  # The program could tell which thread runs an iteration.
        return kernel.body
    body = ir.rewrite(kernel.body, visit)
    if body.same_as(kernel.body):
        return kernel.body
    # A loop that still goes a row at a time would need the layout that the others no longer ask for.
    serial = {loop.loop_var for loop in ir.find(body, ir.For) if not ir.is_collective(loop)}
    indices = [access.starts for access in ir.accesses(body) if access.scope == "fragment"]
    return kernel.body if ir.variables(indices) & serial else body


def _is_independent(counter: ir.Var, loop: ir.ParallelLoop, storage: ir.Storage) -> bool:
    """Whether a loop writes only fragments, each value of the counter in a part of its own."""
    found = ir.accesses(loop.body)
    if not ir.is_pure(loop.body) or ir.has_jump(loop.body) or None in map(ir.as_int, loop.extents):
        return False
    for write in (access for access in found if access.writes):
        if write.scope != "fragment" or not any(start.same_as(counter) for start in write.starts):
            return False
        others = (each for each in found if storage.of(each.buffer).same_as(storage.of(write.buffer)))
        if not all(each.buffer.same_as(write.buffer) and ir.same(each.starts, write.starts) for each in others):
            return False
    return True
