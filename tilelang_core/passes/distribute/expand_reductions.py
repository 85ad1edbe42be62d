"""Lowering of reductions to parallel loops over partial results.

    T.reduce_sum(x, total, dim=1)   ->   for i, j in T.Parallel(m, n): reduce_update(partial[i], x[i, j])
                                         finalize_reducer(partial); total = partial

Each place that reduces gets a fragment of its own, in which every thread accumulates what its iterations see. The
layout of that loop then says which threads hold parts of one result, and `finalize_reducer` combines just those.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..building import regions
from ..building.combiners import combine
from ..driver import Compilation, kernel_pass


def _start(partial: ir.Buffer, combiner: str, of_magnitudes: bool = False) -> ir.Stmt:
    """Fills partial results with the value that changes none."""
    value = 0 if of_magnitudes and combiner == "max" else ir.dtypes.identity(combiner, ir.dtype_of(partial))
    return ops.FILL.stmt(ir.whole(partial), ir.const(value, ir.dtype_of(partial)))


def _room_for(region: ir.Region) -> list[int]:
    """The extents of an on-chip region, with its buffer's size for any that varies."""
    pairs = zip(ir.extents(region), ir.shape_of(region.source), strict=True)
    return [ir.as_int(extent) or size.value for extent, size in pairs]


def _finish(partial: ir.Buffer, options: Any) -> ir.Stmt:
    return ops.FINALIZE_REDUCER.stmt(ir.whole(partial), combiner=options.combiner, nan=options.nan)


@kernel_pass
def expand_reductions(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Turns reductions into loops over partial results, and brings the operands of scans to shared memory."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        op = ir.op_of(stmt)
        if op is ops.REDUCE:
            return _reduce(stmt, compilation)
        return _scan(stmt, compilation) if op is ops.SCAN else None

    return ir.rewrite(_split_reducers(kernel, compilation), visit)


def _reduce(stmt: ir.Stmt, compilation: Compilation) -> ir.Body:
    (source, target), options = ir.args(stmt), ir.attrs(stmt)
    dim, dtype = options.dim, ir.dtypes.working(ir.dtype_of(target))
    axes = sorted({*regions.long_axes(source), dim})
    extents = [ir.extents(source)[axis] for axis in axes]
    indices = regions.counters(extents)
    kept = [index for index, axis in zip(indices, axes, strict=True) if axis != dim]
    value = ir.cast(ir.load(source.source, regions.element(source, indices, axes)), dtype)
    if options.absolute and not ir.dtypes.is_unsigned(dtype):
        value = ops.MATH["abs"](value, dtype=dtype)
    shape, private = regions.tile_shape(target), not ir.is_collective(stmt)
    sizes = [_room_for(target)[axis] for axis in regions.long_axes(target)] or [1]
    partial = compilation.scratch(f"{target.source.name}_partial", sizes, dtype, "local" if private else "fragment")
    if private:
        update, finish = ir.store(partial, kept or [0], combine(options, ir.load(partial, kept or [0]), value)), None
    else:
        update = ops.REDUCE_UPDATE.stmt(
            ir.region(partial, kept or [0]), value, combiner=options.combiner, nan=options.nan
        )
        finish = _finish(partial, options)
    outer = regions.counters(sizes)
    element, result = regions.element(target, outer[: len(shape)]), ir.load(partial, outer)
    if not options.clear:
        result = combine(options, ir.cast(ir.load(target.source, element), dtype), result)
    return [
        ir.allocate(partial),
        _start(partial, options.combiner, options.absolute),
        regions.tile_loop(indices, extents, update, private),
        finish,
        regions.tile_loop(outer, shape or [1], ir.store(target.source, element, result), private),
    ]


def _split_reducers(kernel: ir.Kernel, compilation: Compilation) -> ir.Stmt:
    """Give each update of a user's reducer its partial, which is added in when the reducer is finalized."""
    if not ir.calls(kernel.body, ops.REDUCE_UPDATE, ops.FINALIZE_REDUCER):
        return kernel.body
    partials: dict[ir.Buffer, list[tuple[ir.Buffer, Any]]] = defaultdict(list)
    divergence = Divergence.of(kernel)

    def redirect(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is not ops.REDUCE_UPDATE:
            return None
        (element, value), options = ir.args(stmt), ir.attrs(stmt)
        reducer, dtype = element.source, ir.dtypes.working(ir.dtype_of(element))
        partial = compilation.scratch(f"{reducer.name}_partial", ir.shape_of(reducer), dtype, "fragment")
        partials[reducer].append((partial, options))
        return ops.REDUCE_UPDATE.stmt(ir.region(partial, ir.starts(element)), ir.cast(value, dtype), **options.given)

    def updates(stmt: ir.Stmt) -> ir.Body:
        if ir.ParallelLoop.of(stmt):
            return ir.rewrite(stmt, redirect)
        if ir.op_of(stmt) is ops.REDUCE_UPDATE:
            if divergence.varies(stmt):
                raise ir.error(
                    "a reducer is updated outside T.Parallel with a value that differs between threads",
                    "update it inside a T.Parallel loop",
                )
            return ir.ParallelLoop((ir.var("i"),), (1,), redirect(stmt)).stmt()
        return None

    def restart(reducer: ir.Buffer) -> ir.Body:
        return [_start(partial, options.combiner) for partial, options in partials[reducer]]

    def bracket(stmt: ir.Stmt) -> ir.Body:
        op = ir.op_of(stmt)
        if type(stmt) is ir.AllocBuffer and stmt.buffer in partials:
            return [stmt, [ir.allocate(partial) for partial, _ in partials[stmt.buffer]], restart(stmt.buffer)]
        if op is ops.FILL and regions.is_whole(region := ir.args(stmt)[0]) and region.source in partials:
            return [stmt, restart(region.source)]
        if op is not ops.FINALIZE_REDUCER:
            return None
        reducer, steps = ir.args(stmt)[0].source, []
        for partial, options in partials[reducer]:
            indices = regions.counters(ir.shape_of(reducer))
            old = ir.cast(ir.load(reducer, indices), ir.dtype_of(partial))
            total = combine(options, old, ir.load(partial, indices))
            steps.append(_finish(partial, options))
            steps.append(regions.tile_loop(indices, ir.shape_of(reducer), ir.store(reducer, indices, total), False))
        return [steps, restart(reducer)]

    body = kernel.body
    for reducer, options in {call.args[0].source: ir.attrs(call) for call in ir.calls(body, ops.REDUCE_UPDATE)}.items():
        body = _finalized_before_use(body, reducer, _finish(reducer, options), False)[0]
    return ir.rewrite(ir.rewrite(body, updates), bracket)


def _finalized_before_use(body: ir.Body, reducer: ir.Buffer, finalize: ir.Stmt, pending: bool) -> tuple[ir.Stmt, bool]:
    """With the reducer finalized before any other use that may meet `pending` updates; and whether some remain."""
    result: list[ir.Body] = []
    for stmt in ir.statements(body):
        calls = ir.calls(stmt, ops.REDUCE_UPDATE, ops.FINALIZE_REDUCER, ops.FILL)
        own = {ir.op_of(call) for call in calls if call.args[0].source.same_as(reducer)}
        is_restart = ir.op_of(stmt) in own and regions.is_whole(ir.args(stmt)[0])
        if ir.blocks_of(stmt) and not ir.is_collective(stmt) and own - {ops.FILL}:
            arms = [_finalized_before_use(arm, reducer, finalize, pending) for arm in ir.blocks_of(stmt)]
            if type(stmt) in (ir.For, ir.While) and not pending and arms[0][1]:
                arms = [_finalized_before_use(stmt.body, reducer, finalize, True)]
            always = len(arms) == 2 or type(stmt) is ir.AttrStmt
            pending = any(left for _, left in arms) or (pending and not always)
            stmt = _with_blocks(stmt, [arm for arm, _ in arms])
        elif ops.REDUCE_UPDATE in own or is_restart:
            pending = ops.REDUCE_UPDATE in own
        elif pending and any(access.buffer.same_as(reducer) for access in ir.accesses(stmt)):
            result.append(finalize)
            pending = False
        result.append(stmt)
    return ir.seq(result), pending


def _with_blocks(stmt: ir.Stmt, blocks: list[ir.Stmt]) -> ir.Stmt:
    return ir.map_blocks(stmt, lambda _: blocks.pop(0))


def _scan(stmt: ir.Stmt, compilation: Compilation) -> ir.Body:
    """A scan works on shared memory, in place unless its operands are different buffers."""
    (source, target), options = ir.args(stmt), ir.attrs(stmt)
    if ir.as_int(ir.extents(source)[options.dim]) == 1:
        return ops.COPY.stmt(source, target)
    in_shared = ir.scope_of(source.source) == ir.scope_of(target.source) == "shared"
    may_overlap = source.source.same_as(target.source) and not ir.same(source, target)
    if not ir.is_collective(stmt) or (in_shared and not may_overlap):
        return stmt
    sizes = _room_for(source)
    held = compilation.scratch(f"{target.source.name}_scanned", sizes, ir.dtypes.working(ir.dtype_of(target)), "shared")
    box = ir.region(held, [0] * len(sizes), ir.extents(source))
    return [
        ir.allocate(held),
        ops.COPY.stmt(source, box),
        ops.SCAN.stmt(box, box, **options.given),
        ops.COPY.stmt(box, target),
    ]
