"""Atomic sums of a whole tile in a loop become bulk reductions, which the threads do not wait for.

Before:  for k: ...; atomic_add(dQ[...], dq)
After:   for k: ...; wait; copy(dq, staging); bulk_add(staging, dQ[...])

The threads' own atomics leave a multiprocessor a few bytes at a time, and hold up the GEMMs that follow.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

from ... import ir
from ...hardware.copies import BulkCopies
from ...ir import Effect, ops
from ..analysis import budgets, loads, tile_loads
from ..analysis.dependences import is_shared_sum
from ..analysis.divergence import Divergence
from ..analysis.gemm import Gemm
from ..analysis.ordering import synchronizes_by_hand
from ..building import allocations, regions
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass

_DTYPES = ("float32", "float16", "bfloat16")
_LEAST_BYTES = 4096


class _Sum(NamedTuple):
    """A statement that adds one value to each element of a box of a tensor."""

    target: ir.Region
    into: Callable[[ir.Buffer], ir.Stmt]  #: The statement, storing into a tile of the box's shape instead.


@kernel_pass
def stage_sums(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Puts the tiles that a loop adds atomically from registers into shared memory, where a bulk copy can take them."""
    if not (sums := _Sums.of(kernel, compilation)):
        return kernel.body
    declarations: list[ir.Stmt] = []

    def staged(found: _Sum, here: ir.Facts) -> ir.Body | str:
        tensor, shape = found.target.source, [size.value for size in regions.tile_shape(found.target)]
        tile = ir.buffer("staging", shape, ir.dtype_of(tensor), "shared")
        layout = sums.layouts[tile] = sums.bulk.staging_layout(shape, ir.dtype_of(tensor))
        if Divergence.of(kernel).varies(ir.starts(found.target)):
            return "its place may differ between threads"
        if reason := sums.refusal(ir.whole(tile), found.target, here):
            return reason
        if sums.resident(sum(map(ir.bytes_of, [tile, *(each.buffer for each in declarations)]))) < max(
            sums.resident(0), 1
        ):
            return f"staging it takes {ir.bytes_of(tile)} bytes of shared memory, which a block cannot spare"
        tile = compilation.scratch(f"{tensor.name}_staging", shape, ir.dtype_of(tensor), "shared")
        compilation.record(tile, layout, f"{sums.bulk.name} adds the tile from it")
        declarations.append(ir.allocate(tile, layout=layout))
        return [found.into(tile), ops.COPY.stmt(ir.whole(tile), found.target, combiner="sum", order="relaxed")]

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if (found := _sum(stmt, here)) and sums.is_worthwhile(found.target):
            return sums.unless_declined(found.target, staged(found, here))
        return stmt if ir.is_collective(stmt) or ir.ThreadGroup.of(stmt) else None

    body = ir.rewrite_knowing(kernel.body, facts, visit)
    return [declarations, body] if declarations else kernel.body


@kernel_pass
def send_sums(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Adds the shared tiles that a loop sums atomically by bulk copies, and waits only before it writes them again."""
    if not (sums := _Sums.of(kernel, compilation)):
        return kernel.body
    sources: set[ir.Buffer] = set()

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if not is_shared_sum(stmt) or not sums.is_worthwhile(ir.args(stmt)[1]):
            return stmt if ir.is_collective(stmt) or ir.ThreadGroup.of(stmt) else None
        tile, target = ir.args(stmt)
        if tile.source.name not in compilation.own_buffers and sums.resident(0) > 1:
            return stmt  # Whole rows of atomics are quick, and another block hides them.
        if reason := sums.refusal(tile, target, here):
            return sums.unless_declined(target, reason)
        sources.add(tile.source)
        return ops.BULK_COPY.stmt(tile, target, combiner="sum", automatic=True)

    def role(body: ir.Stmt, here: ir.Facts) -> ir.Body:
        sent = ir.rewrite_knowing(body, here, visit)
        return [sums.with_waits(sent, sources), sums.bulk.wait(0)] if sources else body

    def in_consumers(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt:
        group = ir.ThreadGroup.of(stmt)
        return ir.descend(stmt, here, role) if group and group.first == 0 else stmt

    return (
        ir.rewrite_knowing(kernel.body, facts, in_consumers) if kernel.options.consumers else role(kernel.body, facts)
    )


def _adds(access: ir.Access) -> bool:
    if access.scope != "global" or not access.writes or access.op not in (ops.COPY, ops.ATOMIC):
        return False
    return ir.attrs(access.call).combiner == "sum" and ir.attrs(access.call).order == "relaxed"


def _gemm_loops(kernel: ir.Kernel) -> list[ir.For]:
    """The innermost loops that have a GEMM."""
    loops = [loop for loop in ir.find(kernel.body, ir.For) if ir.calls(loop, ops.GEMM)]
    return [loop for loop in loops if not any(inner in loops for inner in ir.find(loop.body, ir.For))]


def _sum(stmt: ir.Stmt, facts: ir.Facts) -> _Sum | None:
    if ir.op_of(stmt) is ops.COPY and ir.is_collective(stmt) and any(map(_adds, ir.accesses(stmt))):
        source, target = ir.args(stmt)
        in_registers = ir.scope_of(source.source) == "fragment"
        return _Sum(target, lambda tile: ops.COPY.stmt(source, ir.whole(tile))) if in_registers else None
    loop = ir.ParallelLoop.of(stmt)
    if loop is None or len(loop.indices) != 2 or loop.options.given:
        return None
    atomic = inline_indices(loop.body, set(loop.indices))
    if ir.op_of(atomic) is not ops.ATOMIC or not any(map(_adds, ir.accesses(atomic))):
        return None
    (element, value), facts = ir.args(atomic), facts.inside(stmt).inside(stmt.body)
    starts, extents, order = [], [], []
    for index in ir.starts(element):
        if ir.dtype_of(index) not in ("int32", "int64") or not ir.is_arithmetic(index):
            return None
        along, start = facts.index(index).split(loop.indices)
        axes = [axis for axis, name in enumerate(loop.indices) if (along - facts.index(name)).value == 0]
        if along.terms and not axes:
            return None
        order += axes if along.terms else []
        starts.append(start.expr(ir.dtype_of(index)))
        extents.append(loop.extents[axes[0]] if along.terms else 1)
    if sorted(order) != [0, 1] or not ir.is_pure(value):
        return None

    def into(tile: ir.Buffer) -> ir.Stmt:
        return dataclasses.replace(loop, body=ir.store(tile, [loop.indices[axis] for axis in order], value)).stmt()

    return _Sum(ir.region(element.source, starts, extents), into)


class _Sums:
    """Which of a kernel's atomic sums a bulk copy can do."""

    def __init__(self, kernel: ir.Kernel, bulk: BulkCopies, compilation: Compilation) -> None:
        self.kernel, self.bulk, self.compilation = kernel, bulk, compilation
        self.storage, self.loops = ir.Storage(kernel.body), _gemm_loops(kernel)
        self.tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
        self.layouts = allocations.layouts(kernel.body, "shared")

    @classmethod
    def of(cls, kernel: ir.Kernel, compilation: Compilation) -> Self | None:
        bulk = BulkCopies.of(compilation.target)
        if not bulk or bulk.is_off(compilation) or not ir.calls(kernel.body, ops.GEMM):
            return None
        return cls(kernel, bulk, compilation) if any(map(_adds, ir.accesses(kernel.body))) else None

    def is_worthwhile(self, target: ir.Region) -> bool:
        """Whether it is a large tile of a tensor that a loop of GEMMs adds to."""
        shape = [ir.as_int(size) or 0 for size in regions.tile_shape(target)]
        is_large = len(shape) == 2 and math.prod(shape) * ir.dtypes.bits(ir.dtype_of(target)) >= 8 * _LEAST_BYTES
        return is_large and self.storage.of(target.source) in self.storage.written(self.loops)

    def unless_declined(self, target: ir.Region, result: ir.Body | str) -> ir.Body:
        if not isinstance(result, str):
            return result
        self.compilation.remark(f"threads add to `{target.source.name}`, not {self.bulk.name}: {result}")
        return None

    def refusal(self, tile: ir.Region, target: ir.Region, facts: ir.Facts) -> str:
        notes = self.tiles.get(tile.source)
        if self.storage.is_viewed(tile.source) or (notes and notes.managed):
            return f"`{tile.source.name}` has a view, or is a stage of a pipeline"
        if ir.dtype_of(target) not in _DTYPES:
            return f"it is of {ir.dtype_of(target)}"
        copy = ops.BULK_COPY.stmt(tile, target, combiner="sum", automatic=True)
        return self.obstacle(target.source) or self.bulk.refusal(copy, self.layouts, facts, self.compilation)

    def obstacle(self, tensor: ir.Buffer) -> str | None:
        """The kernel cannot observe when a sum lands if it does nothing else with that tensor."""
        body, owner, compilation = self.kernel.body, self.storage.of(tensor), self.compilation
        uses = [access for access in ir.accesses(body) if self.storage.of(access.buffer).same_as(owner)]
        unused = {stmt.value for stmt in ir.find(body, ir.Evaluate)}
        if not all(_adds(access) and access.call in unused for access in uses):
            return "another statement reads or writes that tensor"
        if call := loads.first_call(body, Effect.PUBLISHES | Effect.EXITS | Effect.WAITS_FOR_BLOCKS):
            return f"{call} may need the sum to have landed"
        copies = ir.calls_that_may(body, Effect.STARTS_BULK_COPY)
        by_hand = synchronizes_by_hand(self.kernel, compilation) or not all(ir.any_attr(c, "automatic") for c in copies)
        if by_hand or compilation.configs.get("tl.disable_thread_storage_sync"):
            return "the kernel orders its threads or copies itself"
        if compilation.variant.aliased or ir.calls(body, ops.FROM_ADDRESS):
            return "a tensor that the kernel writes may overlap another"
        return "the kernel would not fit shared memory" if compilation.economy.no_staging else None

    def resident(self, more: int) -> int:
        """The blocks on a multiprocessor, with the tiles that the loops use and so many `more` bytes."""
        stages = {tile_loads.loaded_tile(stmt): loads.stages_of(loop) for loop in self.loops for stmt in ir.walk(loop)}
        in_loops = self.storage.touched(self.loops) & self.tiles.keys()
        used = sum(ir.bytes_of(tile) * (stages.get(tile) or 1) for tile in in_loops)
        return budgets.resident_blocks(self.kernel, used + more, self.compilation.target)

    def with_waits(self, body: ir.Stmt, sources: set[ir.Buffer]) -> ir.Stmt:
        """With a wait before each write of a tile that a sum may still be reading."""
        result: list[ir.Stmt] = []
        written = {tile for tile in self.storage.written(body) if ir.scope_of(tile) == "shared"}
        for stmt in ir.statements(body):
            if ir.calls(ir.blocks_of(stmt), ops.BULK_COPY) and not ir.ThreadGroup.of(stmt):
                stmt = ir.map_blocks(stmt, lambda block: self.with_waits(block, sources))
            elif sources & self.storage.written(stmt):
                with ir.at(stmt.span):
                    result.insert(_before_barrier(result, written), self.bulk.wait(0))
            result.append(stmt)
        return ir.seq(result)


def _before_barrier(stmts: list[ir.Stmt], written: set[ir.Buffer]) -> int:
    """Where a wait goes among the statements before it. It needs a barrier, as a GEMM on a `written` tile does."""
    for at in reversed(range(len(stmts))):
        if ir.calls_that_may(stmts[at], Effect.STARTS_BULK_COPY) or ir.has_jump(stmts[at]):
            break
        if (gemm := Gemm.of(stmts[at])) and written & {gemm.a.buffer, gemm.b.buffer}:
            return at
    return len(stmts)
