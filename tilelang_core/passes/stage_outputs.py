"""Results leave by TMA, which writes whole rows and lets the threads go on.

An accumulator gives each thread only pairs of neighbours, so it is staged in shared memory first: whole if that fits
beside the pipeline's stages, otherwise in pieces through two buffers.
"""

from __future__ import annotations

from collections import Counter

from .. import ir
from ..ir import ops
from ..layout.shared import swizzled
from . import allocations, regions, tma
from .driver import Compilation, kernel_pass
from .plan_shared import synchronizes_by_hand

#: A kernel with one of these may count on its stores having landed, or may end before it has waited for them.
_ORDERING = (ops.THREAD_RETURN, ops.SYNC_GRID, ops.BULK_WAIT, ops.ATOMIC_STORE, ops.DEPENDENT_LAUNCH)


def _scopes(stmt: ir.Stmt) -> tuple[str, ...]:
    return tuple(ir.scope_of(region.source) for region in ir.args(stmt)) if ir.op_of(stmt) is ops.COPY else ()


def _is_plain_store(stmt: ir.Stmt, outputs: set[ir.Buffer]) -> bool:
    """Whether a statement copies to one of these tensors, and lets TMA do it."""
    if ir.op_of(stmt) is not ops.COPY or ir.attrs(stmt).keys() & {"combiner", "disable_tma"}:
        return False
    return ir.args(stmt)[1].source in outputs


def _relays(first: ir.Stmt, second: ir.Stmt) -> bool:
    """Whether the second copy only passes on what the first took from registers to shared memory."""
    if _scopes(first) != ("fragment", "shared") or ir.attrs(first).get("combiner"):
        return False
    middle, (again, target) = ir.args(first)[1], ir.args(second)
    return ir.same(middle, again) and ir.dtype_of(middle) == ir.dtype_of(target)


def _is_stageable(source: ir.Region, target: ir.Region, compilation: Compilation, facts: ir.Facts) -> bool:
    shape, dtype = ir.static_shape(source.source), ir.dtype_of(target)
    layout = swizzled(shape, ir.dtypes.bits(dtype))
    if len(shape) != 2 or not regions.is_whole(source) or shape[0] < 64 or not layout.swizzle:
        return False
    tile = ir.buffer("staging", shape, dtype, "shared")
    return isinstance(tma.plan(ops.COPY.stmt(ir.whole(tile), target), {tile: layout}, facts, compilation), tma.Transfer)


def _outputs(kernel: ir.Kernel, compilation: Compilation) -> set[ir.Buffer]:
    """The tensors whose order of writing the kernel cannot observe: one statement writes them and none reads."""
    if not compilation.has("tma") or not ir.calls(kernel.body, ops.GEMM) or compilation.variant.aliased:
        return set()
    ordered = any(ir.attrs(call).get("order", "relaxed") != "relaxed" for call in ir.calls(kernel.body, ops.ATOMIC))
    if ordered or ir.calls(kernel.body, *_ORDERING) or synchronizes_by_hand(kernel, compilation):
        return set()
    storage = ir.Storage(kernel.body)
    uses = Counter(storage.of(access.buffer) for access in ir.accesses(kernel.body))
    written = [access.buffer for access in ir.accesses(kernel.body) if access.writes and access.scope == "global"]
    return {buffer for buffer in written if uses[storage.of(buffer)] == 1}


@kernel_pass
def forward_outputs(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Joins a copy from registers to shared memory with the copy that takes it on, so that it can be staged better."""
    outputs, stmts = _outputs(kernel, compilation), ir.statements(kernel.body)
    storage = ir.Storage(kernel.body)
    result: list[ir.Stmt] = []
    for position, stmt in enumerate(stmts):
        facts = facts.after(stmt)
        if result and _is_plain_store(stmt, outputs) and _relays(result[-1], stmt):
            source, (middle, target) = ir.args(result[-1])[0], ir.args(stmt)
            read_later = storage.of(middle.source) in storage.read(stmts[position + 1 :])
            if not read_later and _is_stageable(source, target, compilation, facts):
                with ir.at(stmt.span):
                    result[-1] = ops.COPY.stmt(source, target)
                continue
        result.append(stmt)
    return ir.seq(result)


@kernel_pass
def stage_outputs(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Stores result tiles by TMA, staging those that are in registers through shared memory."""
    outputs = _outputs(kernel, compilation)
    if not outputs:
        return kernel.body
    stager = _Stager(kernel, outputs, compilation)
    if "consumers" not in kernel.options:
        return stager.role(kernel.body, facts)

    def in_consumers(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt:
        group = ir.ThreadGroup.of(stmt)
        return ir.descend(stmt, here, stager.role) if group and group.first == 0 else stmt

    return ir.rewrite_knowing(kernel.body, facts, in_consumers)


class _Stager:
    def __init__(self, kernel: ir.Kernel, outputs: set[ir.Buffer], compilation: Compilation) -> None:
        self.kernel, self.outputs, self.compilation = kernel, outputs, compilation
        self.layouts = allocations.layouts(kernel.body, "shared")
        tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
        limit = compilation.target.shared_bytes // kernel.options.get("min_blocks", 1)
        self.room = limit - sum(map(ir.bytes_of, tiles)) - 1024
        self.in_stages = sum(ir.bytes_of(tile) for tile, notes in tiles.items() if notes.get("stages"))
        self.declarations: list[ir.Stmt] = []

    def role(self, body: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Only copies that run once for each tile are taken: a repeated store to one place would have no order."""

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
            is_tile_loop = self.kernel.options.get("persistent") and stmt in ir.statements(body)
            if ir.blocks_of(stmt) and type(stmt) is not ir.IfThenElse and not is_tile_loop:
                return stmt
            if not _is_plain_store(stmt, self.outputs):
                return None
            source, target = ir.args(stmt)
            scope = ir.scope_of(source.source)
            if scope == "fragment" and _is_stageable(source, target, self.compilation, here):
                return self.staged(stmt)
            if scope == "shared" and isinstance(tma.plan(stmt, self.layouts, here, self.compilation), tma.Transfer):
                return [ops.TMA_COPY.stmt(*ir.args(stmt), automatic=True), ops.BULK_WAIT.stmt(pending=0, read=True)]
            return None

        staged = ir.rewrite_knowing(body, facts, visit)
        return [self.declarations, staged, ops.BULK_WAIT.stmt(pending=0, read=True) if self.declarations else None]

    def staged(self, stmt: ir.Stmt) -> ir.Body:
        source, target = ir.args(stmt)
        (rows, columns), dtype = ir.static_shape(source.source), ir.dtype_of(target)
        bits, persistent = ir.dtypes.bits(dtype), self.kernel.options.get("persistent")
        room = self.room if persistent else max(min(self.room, 16384), self.in_stages)  # Finished stages can be reused.
        width, slots = columns, 1
        if rows * columns * bits // 8 > room:
            width, slots = 1024 // bits, 2
            if columns % (slots * width) or slots * rows * 128 > room:
                return None
        if persistent:
            self.room -= slots * rows * width * bits // 8
        else:
            self.in_stages -= slots * rows * width * bits // 8
        tile = self.compilation.scratch(f"{target.source.name}_staging", [slots, rows, width], dtype, "shared")
        layout = swizzled((slots, rows, width), bits)
        self.compilation.record(tile, layout, "TMA stores the result from it")
        self.declarations.append(ir.allocate(tile, layout=str(layout), managed=True))
        piece = ir.var("piece") if slots > 1 else ir.const(0)
        held = ir.region(tile, [ir.floormod(piece, slots), 0, 0], [1, rows, width])
        starts, extents = regions.element(target, [0, ir.mul(piece, width)]), ir.extents(target)
        extents[regions.long_axes(target)[-1]] = width
        until_free = [ops.BULK_WAIT.stmt(pending=slots - 1, read=True), ops.SYNC_THREADS.stmt()]
        steps = [
            until_free if persistent or slots > 1 else None,
            ops.COPY.stmt(ir.region(source.source, [0, ir.mul(piece, width)], [rows, width]), held),
            ops.SYNC_THREADS.stmt(),
            ops.TMA_COPY.stmt(held, ir.region(target.source, starts, extents), automatic=True),
        ]
        return ir.loop(piece, columns // width, steps, ir.ForKind.UNROLLED) if slots > 1 else steps
