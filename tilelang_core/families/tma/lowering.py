"""A bulk copy as the instructions that one thread issues: one for each box, or one for a single row."""

from __future__ import annotations

import math
from typing import Any

from ... import ir
from ...ir import ops
from ...layout.algebra import OFFSET
from ...passes.building import regions
from ...passes.thread.lowering.context import Lowering, unrolled
from .transfers import LONGEST_AXIS, Transfer, plan


def lower_copy(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    transfer = plan(stmt, lowering.layouts, facts, lowering.compilation)
    assert isinstance(transfer, Transfer), transfer
    options, barrier = ir.attrs(stmt), [lowering.value(region, facts) for region in ir.args(stmt)[2:3]]
    expect = ops.MBARRIER_EXPECT.stmt(barrier[0], transfer.bytes) if barrier and not options.expected else None
    if options.pair:
        is_first = ir.eq(ir.floormod(ops.CLUSTER_RANK(dtype="int32"), 2), 0)
        expect = ir.if_then(is_first, ops.MBARRIER_EXPECT.stmt(barrier[0], 2 * transfer.bytes))
    if transfer.box is None:
        body = _one_run(transfer, barrier, expect, lowering, facts)
    else:
        tap = [lowering.value(offset, facts) for offset in ir.args(stmt)[3:]]
        body = [expect, _boxes(transfer, barrier, tap, options, lowering, facts)]
    fence = ops.FENCE.stmt(kind="proxy_global") if options.fenced else None
    body = [fence, body, None if barrier else ops.BULK_COMMIT.stmt()]
    return body if facts.group[1] == 1 else ir.ThreadGroup(facts.group[0], 1, body).stmt()


def lower_box(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """The program's own load or store of one box is one instruction."""
    options, loads, (source, target, *rest) = ir.attrs(stmt), ir.op_of(stmt) is ops.BOX_LOAD, ir.args(stmt)
    if not lowering.compilation.is_mappable(tensor := (source if loads else target).source):
        raise ir.error(
            f"a tensor map needs `{tensor.name}` to start on a multiple of 16 bytes, which is not known here",
            "pass it as a tensor, and clone a slice that starts elsewhere",
        )
    *barrier, tensor_map, start = (lowering.value(each, facts) for each in rest[: 2 + loads])
    coordinates = [lowering.value(each, facts) for each in rest[2 + loads :]]
    fence = ops.FENCE.stmt(kind="proxy_global") if options.fenced else None
    if loads:
        return [fence, ops.TMA_LOAD.stmt(start, tensor_map, barrier[0], 0, *coordinates)]
    return [fence, ops.TMA_STORE.stmt(start, tensor_map, *coordinates, combiner=options.combiner)]


def _one_run(
    transfer: Transfer, barrier: list[ir.Region], expect: ir.Body, lowering: Lowering, facts: ir.Facts
) -> ir.Body:
    """A single row, without a tensor map. If it lies outside the tensor, the thread writes the zeros itself."""
    tensor, (length,) = lowering.value(transfer.tensor, facts), transfer.shape
    corner = [facts.index(start) for start in lowering.nested(ir.starts(transfer.tile), facts)]
    tile = lowering.run(transfer.tile.source, corner, length)
    inside = regions.inside(tensor.source, ir.starts(tensor), facts, ir.extents(tensor))
    if not barrier:
        return ir.if_then(inside, ops.BULK_STORE.stmt(tensor, tile))
    i = ir.var("i")
    zeros = ir.loop(i, length, ir.store(tile.source, [ir.add(ir.starts(tile)[0], i)], 0), rolled=True)
    load = [expect, ops.BULK_LOAD.stmt(tile, tensor, barrier[0])]
    return ir.if_then(inside, load, [zeros, ops.FENCE.stmt(kind="proxy_shared")])


def _boxes(
    transfer: Transfer, barrier: list[ir.Region], tap: list[ir.Expr], options: Any, lowering: Lowering, facts: ir.Facts
) -> ir.Body:
    """One instruction for each box of the tile. A copy with a barrier is a load, and one with a `tap` is im2col's."""
    box = list(transfer.box or ())
    counts = [size // part for size, part in zip(transfer.shape, box, strict=True)]
    counters = [facts.counter("box", count) for count in counts]
    offsets = [index * part for (_, index), part in zip(counters, box, strict=True)]
    blocks = options.cluster_mask
    if options.multicast:  # Each block loads its share of the rows for all.
        size = math.prod(lowering.kernel.options.cluster or ())
        rank = facts.index(ops.CLUSTER_RANK(dtype="int32")) % size
        box[-2], blocks = box[-2] // size, 2**size - 1
        offsets[-2] += rank * box[-2]

    def corner(region: ir.Region) -> list[ir.Index]:
        given = lowering.nested(ir.starts(region), facts)
        starts = [(facts.exact if ir.dtype_of(start) == "int64" else facts.index)(start) for start in given]
        for axis, offset in zip(regions.long_axes(region), offsets, strict=True):
            starts[axis] += offset
        return starts

    buffer, tile = transfer.tensor.source, transfer.tile.source
    parts = dict(zip(regions.long_axes(transfer.tensor), box, strict=True))
    starts, shape = corner(transfer.tensor), ir.shape_of(buffer)
    axes = [axis for axis in reversed(range(len(shape))) if tap or axis in parts or ir.as_int(shape[axis]) != 1]
    # Along an axis of size 1, any index but 0 puts the whole box outside the tensor. So does a corner past its end.
    units = [axis for axis, start in enumerate(starts) if axis not in axes and start.value != 0]
    wide = [ir.dtype_of(start) == "int64" for start in ir.starts(transfer.tensor)]
    coordinates = [_coordinate(starts[axis], wide[axis]) for axis in axes]
    if units:
        inside = ir.all_of([ir.eq(_coordinate(starts[axis], wide[axis]), 0) for axis in units])
        beyond = ir.mul(ir.ceildiv(shape[axes[-1]], 16), 16)
        coordinates[-1] = ir.select(inside, coordinates[-1], ir.cast(beyond, ir.dtype_of(coordinates[-1])))
    name = _tensor_map(buffer, axes, [parts.get(axis, 1) for axis in axes], transfer.swizzle, options.window, lowering)
    offset = ir.Index.of(lowering.layout(tile).unswizzled().position(OFFSET, corner(transfer.tile)))
    memory = ir.region(lowering.physical(tile), [offset.expr()], [math.prod(box)])
    if barrier:
        body = ops.TMA_LOAD.stmt(
            memory, name, barrier[0], blocks, *coordinates, *tap, pair=options.pair, im2col=bool(tap)
        )
    else:
        body = ops.TMA_STORE.stmt(memory, name, *coordinates, combiner=options.combiner)
    for (index, _), count in zip(counters, counts, strict=True):
        body = unrolled(index, count, body)
    return body


def _coordinate(start: ir.Index, is_wide: bool) -> ir.Expr:
    """The engine takes 32 bits, so a 64-bit index beyond them moves to one that is outside the tensor too."""
    if not is_wide:
        return start.expr()
    near = start.extreme(ir.Min, ir.Index.of(LONGEST_AXIS)).extreme(ir.Max, ir.Index.of(-LONGEST_AXIS))
    return ir.cast(near.expr("int64"), "int32")


def _tensor_map(
    buffer: ir.Buffer, axes: list[int], box: list[int], swizzle: int, window: tuple[int, ...], lowering: Lowering
) -> ir.Var:
    """The handle of a map over these axes, innermost first. Equal maps are made once."""
    shape, strides = ir.shape_of(buffer), ir.strides_of(buffer)
    pitches = [ir.expr(16) if ir.as_int(shape[axis]) == 1 else strides[axis] for axis in axes[1:]]
    sizes = [shape[axis] for axis in axes]
    form = {"box": box, "swizzle": swizzle, "window": window}
    call = ops.TENSOR_MAP(lowering.storage.of(buffer), *sizes, *pitches, dtype="handle", **form)
    for made in lowering.on_host:
        if ir.same(made.value, call):
            return made.var
    name = ir.var(lowering.compilation.fresh(f"{buffer.name}_map"), "handle")
    lowering.on_host.append(ir.bind(name, call))
    return name
