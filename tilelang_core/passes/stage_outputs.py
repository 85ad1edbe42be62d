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


def _scopes(stmt: ir.Stmt) -> tuple[str, ...]:
    return tuple(ir.scope_of(region.source) for region in ir.args(stmt)) if ir.op_of(stmt) is ops.COPY else ()


def _is_stageable(source: ir.Region, target: ir.Region, compilation: Compilation, facts: ir.Facts) -> bool:
    shape, dtype = ir.static_shape(source.source), ir.dtype_of(target)
    layout = swizzled(shape, ir.dtypes.bits(dtype))
    if len(shape) != 2 or not regions.is_whole(source) or shape[0] < 64 or not layout.swizzle:
        return False
    tile = ir.buffer("staging", shape, dtype, "shared")
    return isinstance(tma.plan(ops.COPY.stmt(ir.whole(tile), target), {tile: layout}, facts, compilation), tma.Transfer)


def _outputs(kernel: ir.Kernel, compilation: Compilation) -> set[ir.Buffer]:
    """The tensors whose order of writing nothing in the kernel can observe: one statement writes them and none reads."""
    if (
        not compilation.has("tma")
        or not ir.calls(kernel.body, ops.GEMM)
        or compilation.variant.aliased
        or synchronizes_by_hand(kernel, compilation)
    ):
        return set()
    if ir.calls(
        kernel.body, ops.THREAD_RETURN, ops.SYNC_GRID, ops.BULK_WAIT, ops.ATOMIC_STORE, ops.DEPENDENT_LAUNCH
    ) or any(ir.attrs(call).get("order", "relaxed") != "relaxed" for call in ir.calls(kernel.body, ops.ATOMIC)):
        return set()
    storage = ir.Storage(kernel.body)
    uses = Counter(storage.of(access.buffer) for access in ir.accesses(kernel.body))
    written = [access.buffer for access in ir.accesses(kernel.body) if access.writes and access.scope == "global"]
    return {buffer for buffer in written if uses[storage.of(buffer)] == 1}


@kernel_pass
def forward_outputs(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Joins a copy from registers to shared memory with the copy that takes it on, so that it can be staged better."""
    outputs, stmts = _outputs(kernel, compilation), ir.statements(kernel.body)
    storage, result = ir.Storage(kernel.body), []
    for position, stmt in enumerate(stmts):
        facts = facts.after(stmt)
        if (
            result
            and _scopes(result[-1]) == ("fragment", "shared")
            and _scopes(stmt) == ("shared", "global")
            and not ir.attrs(stmt).keys() & {"combiner", "disable_tma"}
        ):
            (source, middle), (again, target) = ir.args(result[-1]), ir.args(stmt)
            is_relay = (
                ir.same(middle, again)
                and ir.dtype_of(middle) == ir.dtype_of(target)
                and not ir.attrs(result[-1]).get("combiner")
            )
            if (
                is_relay
                and target.source in outputs
                and storage.of(middle.source) not in storage.read(stmts[position + 1 :])
                and _is_stageable(source, target, compilation, facts)
            ):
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
    return ir.rewrite_knowing(
        kernel.body,
        facts,
        lambda stmt, here: (
            ir.descend(stmt, here, stager.role) if (group := ir.ThreadGroup.of(stmt)) and group.first == 0 else stmt
        ),
    )


class _Stager:
    def __init__(self, kernel: ir.Kernel, outputs: set[ir.Buffer], compilation: Compilation) -> None:
        self.kernel, self.outputs, self.compilation = kernel, outputs, compilation
        self.layouts = allocations.layouts(kernel.body, "shared")
        sizes = {
            buffer: ir.bytes_of(buffer)
            for buffer in allocations.declared(allocations.without_unused(kernel.body), "shared")
        }
        self.room = compilation.target.shared_bytes // kernel.options.get("min_blocks", 1) - sum(sizes.values()) - 1024
        self.largest = sum(
            size for buffer, size in sizes.items() if allocations.declared(kernel.body, "shared")[buffer].get("stages")
        )
        self.declarations: list[ir.Stmt] = []

    def role(self, body: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Only copies that run once for each tile are taken: a repeated store to one place would have no order."""

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
            is_tile_loop = self.kernel.options.get("persistent") and any(
                stmt.same_as(each) for each in ir.statements(body)
            )
            if ir.blocks_of(stmt) and type(stmt) is not ir.IfThenElse and not is_tile_loop:
                return stmt
            scopes = _scopes(stmt)
            if (
                scopes[1:] != ("global",)
                or ir.args(stmt)[1].source not in self.outputs
                or ir.attrs(stmt).keys() & {"combiner", "disable_tma"}
            ):
                return None
            if scopes[0] == "fragment" and _is_stageable(*ir.args(stmt), self.compilation, here):
                return self.staged(stmt)
            if scopes[0] == "shared" and isinstance(tma.plan(stmt, self.layouts, here, self.compilation), tma.Transfer):
                return [ops.TMA_COPY.stmt(*ir.args(stmt), automatic=True), ops.BULK_WAIT.stmt(pending=0, read=True)]
            return None

        staged = ir.rewrite_knowing(body, facts, visit)
        return [self.declarations, staged, ops.BULK_WAIT.stmt(pending=0, read=True) if self.declarations else None]

    def staged(self, stmt: ir.Stmt) -> ir.Body:
        source, target = ir.args(stmt)
        (rows, columns), dtype = ir.static_shape(source.source), ir.dtype_of(target)
        bits, persistent = ir.dtypes.bits(dtype), self.kernel.options.get("persistent")
        room = self.room if persistent else max(min(self.room, 16384), self.largest)  # Finished stages can be reused.
        width, slots = columns, 1
        if rows * columns * bits // 8 > room:
            width, slots = 1024 // bits, 2
            if columns % (slots * width) or slots * rows * 128 > room:
                return None
        if persistent:
            self.room -= slots * rows * width * bits // 8
        else:
            self.largest -= slots * rows * width * bits // 8
        tile = self.compilation.scratch(f"{target.source.name}_staging", [slots, rows, width], dtype, "shared")
        layout = swizzled((slots, rows, width), bits)
        self.compilation.record(tile, layout, "TMA stores the result from it")
        self.declarations.append(ir.allocate(tile, layout=str(layout), managed=True))
        piece = ir.var("piece") if slots > 1 else ir.const(0)
        held = ir.region(tile, [ir.floormod(piece, slots), 0, 0], [1, rows, width])
        starts, extents = regions.element(target, [0, ir.mul(piece, width)]), ir.extents(target)
        extents[regions.long_axes(target)[-1]] = width
        steps = [
            [ops.BULK_WAIT.stmt(pending=slots - 1, read=True), ops.SYNC_THREADS.stmt()]
            if persistent or slots > 1
            else None,
            ops.COPY.stmt(ir.region(source.source, [0, ir.mul(piece, width)], [rows, width]), held),
            ops.SYNC_THREADS.stmt(),
            ops.TMA_COPY.stmt(held, ir.region(target.source, starts, extents), automatic=True),
        ]
        return ir.loop(piece, columns // width, steps, ir.ForKind.UNROLLED) if slots > 1 else steps
