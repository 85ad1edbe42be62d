"""The operations on tensor memory as the instructions of one thread, or of each warp.

Each is fenced against the barriers around it, so a program needs no fences of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ... import ir
from ...ir import ops
from ...layout.algebra import OFFSET, REGISTER
from ...passes.analysis.gemm import GemmOperand
from ...passes.analysis.tensor_memory import is_paired
from ...passes.building import allocations
from ...passes.thread.flatten_buffers import with_check
from ...passes.thread.lowering.context import Lowering, unrolled
from . import descriptors, tiles
from .gemms import TensorMemoryGemm

_MOST_WORDS = 32  # Of one load or store. All its registers must be adjacent, which is hard to arrange for more.
_Offset = ir.Index | int


def _address(
    region: ir.Region, row: _Offset, column: _Offset, lowering: Lowering, facts: ir.Facts, lane: _Offset = 0
) -> ir.Expr:
    """Of the column that holds an element, counted from the region's corner."""
    body, tile = lowering.kernel.body, region.source
    notes, corner = allocations.declared(body, "tmem")[tile], _corner(region, lowering, facts)
    position = notes.layout.position(REGISTER, [*corner[:-2], corner[-2] + row, corner[-1] + column])
    offset = (ir.Index.of(position) // tiles.per_word(tile) + lane * 2**16).expr()
    last = [(start + extent.value - 1).expr() for start, extent in zip(corner, ir.extents(region), strict=True)]
    for indices in ([start.expr() for start in corner], last):
        offset = with_check(offset, tile, indices, facts)
    start = ir.calls(body, ops.TCGEN05_FREE)[0].args[0]
    return ops.TCGEN05_ADDRESS(start, offset, dtype="int32", tile=tile.name, origin=notes.offset or 0)


def _corner(region: ir.Region, lowering: Lowering, facts: ir.Facts) -> list[ir.Index]:
    return [facts.index(ir.cast(start, "int32")) for start in lowering.nested(ir.starts(region), facts)]


def _descriptor(
    tile: ir.Buffer, index: Sequence[ir.Index], fields: int, lowering: Lowering, facts: ir.Facts
) -> ir.Expr:
    offset = ir.Index.of(lowering.layout(tile).unswizzled().position(OFFSET, index)).expr()
    start = ir.region(lowering.physical(tile), [with_check(offset, tile, [each.expr() for each in index], facts)])
    return ops.TCGEN05_DESCRIPTOR(start, dtype="uint64", fields=fields)


def _by_first_thread(body: ir.Body, facts: ir.Facts) -> ir.Body:
    return body if facts.group[1] == 1 else ir.ThreadGroup(facts.group[0], 1, body).stmt()


def lower_gemm(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    gemm = TensorMemoryGemm(stmt, facts)
    counts = gemm.m // gemm.rows, gemm.n // gemm.columns, gemm.k // gemm.depth
    (i, row), (j, column), (s, step) = map(facts.counter, ("i", "j", "step"), counts)
    row, column, k = row * gemm.rows, column * gemm.columns, step * gemm.depth

    def matrix(operand: GemmOperand, first: ir.Index, rows: int) -> ir.Expr:
        tile = operand.buffer
        if ir.scope_of(tile) == "tmem":
            return _address(operand.region, first, k, lowering, facts)
        swizzle = lowering.layout(tile).swizzle
        assert swizzle is not None
        width, (*leading, down, across) = 16 * swizzle.ways, _corner(operand.region, lowering, facts)
        index = [*leading, down + first, across + k] if operand.depth_last else [*leading, down + k, across + first]
        has_panels = rows * gemm.room(ir.dtype_of(tile)) > 8 * width
        panels = 16 if operand.depth_last else ir.static_shape(tile)[-2] * width * has_panels
        return _descriptor(tile, index, descriptors.matrix_fields(width, panels, 8 * width), lowering, facts)

    majors = not gemm.a.depth_last, not gemm.b.depth_last
    bits = descriptors.instruction(gemm.kind, gemm.dtypes, gemm.rows * gemm.blocks, gemm.columns, majors)
    instruction, scales = ir.Index.of(bits), []
    for side, (covered, first) in enumerate(zip(gemm.options.granularity, (row, column), strict=False)):
        start = facts.index(ir.cast(lowering.value(gemm.scales[2], facts), "int32"))
        instruction += (start + k) // covered % 4 * 2 ** descriptors.SCALE_BYTE_SHIFTS[side]
        word = k // (4 * covered) * gemm.scale_columns(side) + first // 32
        scales.append(_address(gemm.scales[side], 0, word, lowering, facts))
    accumulate = ir.binary(ir.Or, lowering.value(gemm.accumulate, facts), ir.lt(0, step.expr()))
    a, b = matrix(gemm.a, row, gemm.rows), matrix(gemm.b, column, gemm.columns // gemm.blocks)
    operands = _address(gemm.c, row, column, lowering, facts), a, b
    mma = ops.TCGEN05_MMA.stmt(*operands, instruction.expr(), accumulate, *scales, form=gemm.kind, pair=gemm.blocks > 1)
    body = unrolled(i, counts[0], unrolled(j, counts[1], unrolled(s, counts[2], mma)))
    return _by_first_thread([ops.TCGEN05_FENCE.stmt(), body], facts)


def lower_scales(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    source, target = ir.args(stmt)
    count = ir.extents(source)[-1].value // tiles.LANES
    (name, chunk), (*leading, first) = facts.counter("chunk", count), _corner(source, lowering, facts)
    fields = descriptors.matrix_fields(0, 0, 128)  # Eight rows of 16 bytes lie together.
    descriptor = _descriptor(source.source, [*leading, first + chunk * tiles.LANES], fields, lowering, facts)
    copy = ops.TCGEN05_CP.stmt(_address(target, 0, chunk * 4, lowering, facts), descriptor, pair=ir.attrs(stmt).pair)
    return _by_first_thread([ops.TCGEN05_FENCE.stmt(), unrolled(name, count, copy)], facts)


def lower_commit(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    operands = [lowering.value(ir.args(stmt)[0], facts)]
    if ir.attrs(stmt).pair:
        leader = ir.mul(ir.floordiv(ops.CLUSTER_RANK(dtype="int32"), 2), 2)
        is_one_pair = math.prod(lowering.kernel.options.cluster or ()) == 2
        operands.append(3 if is_one_pair else ir.binary(ir.LShift, ir.const(3), leader))
    return _by_first_thread(ops.TCGEN05_COMMIT.stmt(*operands, pair=is_paired(lowering.kernel.body)), facts)


def lower_copy(stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    source, target = ir.args(stmt)
    loads = ir.scope_of(source.source) == "tmem"
    region, fragment = (source, target.source) if loads else (target, source.source)
    tile, layout = region.source, lowering.layout(fragment)
    assert layout == tiles.fragment_layout(region, facts), f"{fragment.name} has lost its layout"
    run = math.prod(digit.size for digit in layout.on(REGISTER) if digit.dim == 1)
    length = math.gcd(run, _MOST_WORDS * tiles.per_word(tile))
    name, part = facts.counter("part", count := layout.extent(REGISTER) // length)
    warp = (facts.index(lowering.kernel.thread) - facts.group[0]) // 32
    row, column = layout.index(warp * 32, part * length)
    address = _address(region, row, column, lowering, facts, lane=warp % 4 * 32)
    packed = tiles.is_spread(tile, allocations.layouts(lowering.kernel.body, "tmem")[tile])
    split = 0 if tiles.row_unit(tile) == tiles.LANES else run if packed else run // tiles.per_word(tile)
    registers = lowering.physical(fragment)
    op, some = ops.TCGEN05_LD if loads else ops.TCGEN05_ST, ir.region(registers, [(part * length).expr()], [length])
    return [
        ops.TCGEN05_FENCE.stmt(),
        unrolled(name, count, op.stmt(some, address, split=split, packed=packed)),
        ops.TCGEN05_WAIT.stmt(*[ir.whole(registers)] * loads),
        ops.TCGEN05_FENCE.stmt(before=True),
    ]
