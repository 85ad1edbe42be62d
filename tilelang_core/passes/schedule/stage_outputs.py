"""Results leave by TMA, which writes whole rows and lets the threads go on.

An accumulator gives each thread only pairs of neighbours, so it is staged in shared memory first: whole if that fits
beside the pipeline's stages, otherwise in pieces through two buffers. In a persistent kernel each warp group stores
its own rows, so that one can start the next tile while another finishes the last.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from ... import ir
from ...ir import ops
from ...layout import transfer
from ...layout.algebra import THREAD, Layout
from ...layout.shared import swizzled
from ..analysis import budgets, epilogues, tma
from ..analysis.ordering import synchronizes_by_hand
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass

#: A kernel with one of these may count on its stores having landed, or may end before it has waited for them.
_ORDERING = (ops.THREAD_RETURN, ops.SYNC_GRID, ops.BULK_WAIT, ops.ATOMIC_STORE, ops.DEPENDENT_LAUNCH)
_GROUP, _BAND = 128, 64  # The threads of a warp group, and the rows of one WGMMA.
_PIECE_BYTES = (128, 64)  # The rows of a piece, best first. Each is the width of a swizzle.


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
        self.fragments = allocations.layouts(kernel.body, "fragment")
        tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
        limit = compilation.target.shared_bytes // kernel.options.get("min_blocks", 1)
        self.room = limit - sum(map(ir.bytes_of, tiles)) - 1024
        self.in_stages = sum(ir.bytes_of(tile) for tile, notes in tiles.items() if notes.get("stages"))
        self.declarations: list[ir.Stmt] = []

    def role(self, body: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Only copies that run once for each tile are taken: a repeated store to one place would have no order."""
        guarded = not self.compilation.configs.get("tl.disable_safe_memory_legalize")

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
            is_tile_loop = self.kernel.options.get("persistent") and stmt in ir.statements(body)
            if epilogue := epilogues.find(stmt, here, guarded):
                return self.split(epilogue, here) or stmt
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

    def split(self, epilogue: epilogues.Epilogue, facts: ir.Facts) -> ir.Body:
        """The loop into registers of the accumulator's layout, and their staged copy; None if they cannot have one."""
        tensor, layout = epilogue.target.source, self.fragments.get(epilogue.accumulator)
        if tensor not in self.outputs or layout is None:
            return None
        values = self.compilation.scratch(f"{tensor.name}_values", layout.shape, ir.dtype_of(tensor), "fragment")
        if not _is_stageable(ir.whole(values), epilogue.target, self.compilation, facts):
            return None
        self.fragments[values] = layout
        if (copy := self.staged(ops.COPY.stmt(ir.whole(values), epilogue.target))) is None:
            return None
        self.compilation.record(values, layout, f"it follows `{epilogue.accumulator.name}`")
        return [ir.allocate(values, layout=str(layout)), epilogue.into(values), copy]

    def staged(self, stmt: ir.Stmt) -> ir.Body:
        source, target = ir.args(stmt)
        (rows, columns), dtype = ir.static_shape(source.source), ir.dtype_of(target)
        bits, persistent = ir.dtypes.bits(dtype), self.kernel.options.get("persistent")
        room = self.room if persistent else max(min(self.room, 16384), self.in_stages)  # Finished stages can be reused.
        width, slots = columns, 1
        if rows * columns * bits // 8 > room:
            if budgets.hint_line(
                self.kernel, "min_blocks"
            ):  # Pieces may need a conversion, for which there is no room.
                return None
            slots = 2
            fitting = (size * 8 // bits for size in _PIECE_BYTES if slots * rows * size <= room)
            if not (width := next((each for each in fitting if columns % (slots * each) == 0), 0)):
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
        slot, column = ir.floormod(piece, slots), ir.mul(piece, width)

        def store(first: int, count: int) -> ir.Stmt:
            extents = ir.extents(target)
            for axis, extent in zip(regions.long_axes(target), (count, width), strict=True):
                extents[axis] = extent
            there = ir.region(target.source, regions.element(target, [first, column]), extents)
            return ops.TMA_COPY.stmt(ir.region(tile, [slot, first, 0], [1, count, width]), there, automatic=True)

        until_free: list[ir.Body] = [ops.SYNC_THREADS.stmt()]
        stores: list[ir.Body] = [ops.SYNC_THREADS.stmt(), store(0, rows)]
        pending, hints = slots - 1, {}
        if persistent and (by_rows := self.by_rows(source.source, width)):
            groups = by_rows.extent(THREAD) // _GROUP
            bands = [range(group * _BAND, rows, groups * _BAND) for group in range(groups)]
            until_free = [_in_group(group, until_free) for group in range(groups)]
            stores = [
                _in_group(group, [ops.SYNC_THREADS.stmt(), [store(first, _BAND) for first in firsts]])
                for group, firsts in enumerate(bands)
            ]
            pending, hints = pending * len(bands[0]), {"layout": str(by_rows)}
        held = ir.region(tile, [slot, 0, 0], [1, rows, width])
        steps = [
            [ops.BULK_WAIT.stmt(pending=pending, read=True), until_free] if persistent or slots > 1 else None,
            ops.COPY.stmt(ir.region(source.source, [0, column], [rows, width]), held, **hints),
            stores,
        ]
        return ir.loop(piece, columns // width, steps, ir.ForKind.UNROLLED) if slots > 1 else steps

    def by_rows(self, fragment: ir.Buffer, width: int) -> Layout | None:
        """The layout of `width` columns of a fragment, if the consumers' warp groups take bands of its rows in turn."""
        layout, threads = self.fragments.get(fragment), self.kernel.options["consumers"]
        if layout is None or layout.replicas or layout.extent(THREAD) != threads or threads <= _GROUP:
            return None
        rows, columns = layout.shape
        row, column = np.indices((rows, columns), sparse=True)
        in_turn = layout.position(THREAD, [row, column]) // _GROUP == row // _BAND % (threads // _GROUP)
        if rows % (threads // _GROUP * _BAND) or not np.all(in_turn):
            return None
        part = transfer.pull(layout, transfer.IndexMap(list), (rows, width), 1, fill=False)
        return part if part and not part.replicas and transfer.is_local(part, transfer.IndexMap(list), layout) else None


def _in_group(number: int, body: ir.Body) -> ir.Stmt:
    return ir.ThreadGroup(number * _GROUP, _GROUP, body).stmt()
