"""Lowering from the block's program to one thread's (SIMT). The families lower their own operations.

Before:  for i in parallel(512): y[i] = x[i]
After:   for e in 0..4: y[thread * 4 + e] = x[e], if x is a fragment of 128 threads
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ...ir import ops
from ..building import allocations
from ..building.combiners import combine
from ..driver import Compilation
from .lowering.context import Lowering
from .lowering.loops import lower_loop
from .lowering.reductions import lower_finalize, lower_scan


def lower_to_threads(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Applies the layouts: each thread gets its iterations, its registers and the hardware's instructions."""
    storage = ir.Storage(func.body)

    def visit(stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        kernel = ir.Kernel.of(stmt)
        if kernel is None:
            return None
        lowering = Lowering(kernel, storage, compilation)
        body = _Lowerer(lowering).block(_initialize_barriers(kernel), facts.in_kernel(kernel))
        prologues = [family.prologue(lowering) for family in compilation.target.families]
        lowered = dataclasses.replace(kernel, body=[*lowering.preamble.values(), prologues, body])
        return [lowering.on_host, lowered.stmt()]

    return ir.with_body(func, ir.rewrite_knowing(func.body, compilation.facts(), visit))


def _initialize_barriers(kernel: ir.Kernel) -> ir.Body:
    """The body after the first thread has set up every mbarrier and all have seen that."""
    barriers = [stmt for stmt in ir.find(kernel.body, ir.AllocBuffer) if ir.scope_of(stmt.buffer) == "barrier"]
    if not barriers:
        return kernel.body
    rest = ir.rewrite(kernel.body, lambda stmt: [] if stmt in barriers else None)
    with ir.at(barriers[0].span):
        clustered = kernel.options.cluster is not None
        is_shown = clustered or ir.calls(rest, ops.BULK_COPY, ops.BOX_LOAD)  # To other blocks, or to the copy engine.
        fence = ops.FENCE.stmt(kind="barrier_init") if is_shown else None
        publish = ops.SYNC_CLUSTER.stmt(relaxed=True) if clustered else ops.SYNC_THREADS.stmt()
        declarations = allocations.annotate(barriers, {stmt.buffer: {"counts": None} for stmt in barriers})
        return [declarations, ir.ThreadGroup(0, 1, [*map(_initialize, barriers), fence]).stmt(), publish, rest]


def _initialize(allocation: ir.AllocBuffer) -> ir.Body:
    def init(index: ir.Value, count: int) -> ir.Stmt:
        return ops.MBARRIER_INIT.stmt(ir.region(allocation.buffer, [index]), count)

    counts, i = ir.attrs(allocation).counts, ir.var("i")
    with ir.at(allocation.span):
        if len(counts) > 1 and len(set(counts)) == 1:
            return ir.loop(i, len(counts), init(i, counts[0]), ir.ForKind.UNROLLED)
        return [init(index, count) for index, count in enumerate(counts)]


class _Lowerer:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering

    def block(self, body: ir.Body, facts: ir.Facts) -> ir.Stmt:
        return ir.rewrite_knowing(body, facts, self.statement)

    def statement(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        lowering, op = self.lowering, ir.op_of(stmt)
        if loop := ir.ParallelLoop.of(stmt):
            return lower_loop(loop, lowering, facts, self.block)
        if (group := ir.ThreadGroup.of(stmt)) and (group.first, group.count) == facts.group:
            return self.block(group.body, facts)
        for family in lowering.compilation.target.families:
            if op in family.lowers and (body := family.lower(stmt, lowering, facts)) is not None:
                return body
        if op is ops.FINALIZE_REDUCER:
            return lower_finalize(stmt, lowering, facts)
        if op is ops.SCAN:
            return lower_scan(stmt, lowering, facts, self.block)
        if op is ops.SYNC_THREADS:
            return lowering.barrier(facts)
        if op is ops.REDUCE_UPDATE:
            element, value = ir.args(stmt)
            total = combine(ir.attrs(stmt), ir.load(element.source, ir.starts(element)), value)
            stmt = ir.store(element.source, ir.starts(element), total)
        if type(stmt) is ir.Store:
            place = lowering.place(stmt.buffer, lowering.nested(stmt.indices, facts), facts)
            return ir.store(*place, lowering.value(stmt.value, facts))
        if type(stmt) is ir.AllocBuffer and ir.scope_of(stmt.buffer) == "tmem":
            return []  # Instructions take its address.
        if type(stmt) is ir.AllocBuffer and lowering.is_tile(stmt.buffer):
            options = ir.attrs(stmt)
            return ir.allocate(lowering.physical(stmt.buffer), offset=options.offset, zeroed=options.zeroed)
        lowered = ir.map_exprs(ir.descend(stmt, facts, self.block), lambda node: lowering.value(node, facts))
        if type(lowered) is ir.IfThenElse:
            return ir.if_then(lowered.condition, lowered.then_case, lowered.else_case)
        return lowered
