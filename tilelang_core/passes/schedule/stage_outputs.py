"""The epilogue: results leave by bulk copies, which write whole rows and let the threads go on.

    copy(accumulator, C[...])      becomes      copy(accumulator, staging); sync_threads(); bulk_copy(staging, C[...])

An accumulator gives each thread only pairs of neighbours, so it is staged in shared memory first: whole if that fits
beside the pipeline's stages, otherwise in pieces through two buffers. In a persistent kernel each warp group stores
its own rows, so that one can start the next tile while another finishes the last.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Self

import numpy as np

from ... import ir
from ...hardware.copies import BulkCopies
from ...ir import Effect, ops
from ...layout import transfer
from ...layout.algebra import THREAD, Layout
from ..analysis import budgets, epilogues, loads
from ..analysis.divergence import Divergence
from ..analysis.ordering import synchronizes_by_hand
from ..analysis.sliding_stores import rewritten_tensors
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass

#: A kernel with one of these may count on its stores having landed, or may end before it has waited for them.
_OBSTACLES = Effect.PUBLISHES | Effect.EXITS | Effect.AWAITS_BULK_COPIES
_BAND = 64  # The rows of an accumulator that a warp group holds together. A tile with fewer is not worth staging.
_MOST_ADDED = 16384  # The shared memory that staging may add to a block that shares its multiprocessor.


class _Outputs:
    """Which of a kernel's stores a bulk copy can do."""

    def __init__(self, kernel: ir.Kernel, bulk: BulkCopies, compilation: Compilation) -> None:
        self.kernel, self.bulk, self.compilation = kernel, bulk, compilation
        self.storage = ir.Storage(kernel.body)
        self.uses = Counter(self.storage.of(access.buffer) for access in ir.accesses(kernel.body))
        self.uses.update(map(self.storage.of, rewritten_tensors(kernel)))
        self.obstacle = None
        if synchronizes_by_hand(kernel, compilation, surely=True):
            self.obstacle = "the kernel orders its threads with barriers of its own"
        elif call := loads.first_call(kernel.body, _OBSTACLES | Effect.GROUP_BARRIER):
            self.obstacle = f"{call} may need the store to have landed"
        elif compilation.variant.aliased:
            self.obstacle = "in this call, a tensor that the kernel writes overlaps another"

    @classmethod
    def of(cls, kernel: ir.Kernel, compilation: Compilation) -> Self | None:
        bulk = BulkCopies.of(compilation.target)
        applies = bulk and not bulk.is_off(compilation) and ir.calls(kernel.body, ops.GEMM)
        return cls(kernel, bulk, compilation) if bulk and applies else None

    def is_plain_store(self, stmt: ir.Stmt) -> bool:
        is_store = ir.op_of(stmt) is ops.COPY and ir.scope_of(ir.args(stmt)[1].source) == "global"
        return is_store and not ir.attrs(stmt).combiner and not self.bulk.is_off(self.compilation, stmt)

    def why_ordered(self, tensor: ir.Buffer) -> str | None:
        """The kernel cannot observe when a tensor is written if one statement writes it and none reads."""
        is_alone = self.uses[self.storage.of(tensor)] == 1
        return self.obstacle or (None if is_alone else "another statement or iteration reads or writes that tensor")

    def why_unstaged(self, source: ir.Region, target: ir.Region, facts: ir.Facts) -> str | None:
        shape, dtype = ir.static_shape(source.source), ir.dtype_of(target)
        if len(shape) != 2 or not regions.is_whole(source) or shape[0] < _BAND:
            return f"it is not a whole fragment with two axes and at least {_BAND} rows"
        if not (layout := self.bulk.staging_layout(shape, dtype)).swizzle:
            return f"no swizzle fits a tile of {shape[0]} x {shape[1]} {dtype}"
        tile = ir.buffer("staging", shape, dtype, "shared")
        return self.bulk.refusal(ops.COPY.stmt(ir.whole(tile), target), {tile: layout}, facts, self.compilation)


def _is_staging(stmt: ir.Stmt) -> bool:
    is_copy = ir.op_of(stmt) is ops.COPY and not ir.attrs(stmt).combiner
    return is_copy and [ir.scope_of(region.source) for region in ir.args(stmt)] == ["fragment", "shared"]


def _relays(first: ir.Stmt, second: ir.Stmt) -> bool:
    """Whether the second copy only passes on what the first took from registers to shared memory."""
    middle, target = ir.args(second)
    return _is_staging(first) and ir.same(ir.args(first)[1], middle) and ir.dtype_of(middle) == ir.dtype_of(target)


@kernel_pass
def forward_outputs(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Joins a copy from registers to shared memory with the copy that takes it on, so that it can be staged better."""
    if not (outputs := _Outputs.of(kernel, compilation)):
        return kernel.body
    stmts, storage = ir.statements(kernel.body), outputs.storage
    result: list[ir.Stmt] = []
    for position, stmt in enumerate(stmts):
        facts = facts.after(stmt)
        if result and outputs.is_plain_store(stmt) and _relays(result[-1], stmt):
            source, (middle, target) = ir.args(result[-1])[0], ir.args(stmt)
            # If threads must do the store, `stage_outputs` says why.
            if not outputs.why_ordered(target.source) and not outputs.why_unstaged(source, target, facts):
                with ir.at(stmt.span):
                    if storage.of(middle.source) not in storage.read(stmts[position + 1 :]):
                        result[-1] = ops.COPY.stmt(source, target)
                        continue
                    compilation.remark(f"the result stays staged in `{middle.source.name}`, which is read again later")
        result.append(stmt)
    return ir.seq(result)


@kernel_pass
def stage_outputs(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Stores result tiles by bulk copies, staging those that are in registers through shared memory."""
    if not (outputs := _Outputs.of(kernel, compilation)):
        return kernel.body
    stager = _Stager(outputs)
    if not kernel.options.consumers:
        return stager.role(kernel.body, facts)

    def in_consumers(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt:
        group = ir.ThreadGroup.of(stmt)
        return ir.descend(stmt, here, stager.role) if group and group.first == 0 else stmt

    return ir.rewrite_knowing(kernel.body, facts, in_consumers)


class _Stager:
    def __init__(self, outputs: _Outputs) -> None:
        self.outputs, self.bulk, self.compilation = outputs, outputs.bulk, outputs.compilation
        kernel = self.kernel = outputs.kernel
        self.group = self.compilation.target.warp_group
        self.layouts = allocations.layouts(kernel.body, "shared")
        self.fragments = epilogues.likely_layouts(kernel.body)
        self.room = budgets.spare_bytes(kernel, self.compilation.target, {})
        tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
        self.in_stages = sum(ir.bytes_of(tile) for tile, notes in tiles.items() if notes.stages)
        self.declarations: list[ir.Stmt] = []

    def role(self, body: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Only copies that run once for each tile are taken: a repeated store to one place would have no order."""
        guarded = not self.compilation.configs.get("tl.disable_safe_memory_legalize")

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
            is_tile_loop = self.kernel.options.persistent and stmt in ir.statements(body)
            if epilogue := epilogues.find(stmt, here, guarded, self.is_uniform):
                return self.unless_declined(epilogue.target, lambda: self.split(epilogue, here)) or stmt
            if ir.blocks_of(stmt) and type(stmt) is not ir.IfThenElse and not is_tile_loop:
                sent = {ir.location(each.span) for each in ir.walk(stmt) if ir.op_of(each) is ops.BULK_COPY}
                stores = filter(self.outputs.is_plain_store, ir.walk(stmt))
                for store in (each for each in stores if ir.location(each.span) not in sent):
                    with ir.at(store.span):
                        self.unless_declined(ir.args(store)[1], lambda: "it is inside a loop or a group of threads")
                return stmt
            if not self.outputs.is_plain_store(stmt):
                return None
            return self.unless_declined(ir.args(stmt)[1], lambda: self.stored(stmt, here))

        staged = ir.rewrite_knowing(body, facts, visit)
        return [self.declarations, staged, self.bulk.wait(0) if self.declarations else None]

    def is_uniform(self, value: ir.Expr) -> bool:
        """It may load only the threads' own variables, and tensors that the kernel does not write."""
        storage, divergence = self.outputs.storage, Divergence.of(self.kernel)
        written = storage.written(self.kernel.body)
        is_settled = all(
            ir.scope_of(each) in ir.PRIVATE or (ir.scope_of(each) == "global" and each not in written)
            for each in storage.read(value)
        )
        return is_settled and not divergence.varies(value)

    def unless_declined(self, target: ir.Region, rewrite: Callable[[], ir.Body | str]) -> ir.Body:
        """What `rewrite` makes of a store. If that is a reason, it leaves a remark, unless the tile is too small."""
        result = self.outputs.why_ordered(target.source) or rewrite()
        if not isinstance(result, str):
            return result
        sizes = [ir.as_int(size) or 0 for size in regions.tile_shape(target)]
        if len(sizes) > 1 and sizes[-2] >= _BAND:
            self.compilation.remark(f"threads store `{target.source.name}`, not {self.bulk.name}: {result}")
        return None

    def stored(self, copy: ir.Stmt, facts: ir.Facts) -> ir.Body | str:
        source, target = ir.args(copy)
        if ir.scope_of(source.source) == "fragment":
            return self.outputs.why_unstaged(source, target, facts) or self.staged(source, target)
        if ir.scope_of(source.source) != "shared":
            return None
        refusal = self.bulk.refusal(copy, self.layouts, facts, self.compilation)
        return refusal or [ops.BULK_COPY.stmt(source, target, automatic=True), self.bulk.wait(0)]

    def split(self, epilogue: epilogues.Epilogue, facts: ir.Facts) -> ir.Body | str:
        """The loop into registers of the accumulator's layout, and their staged copy. Partial tiles keep the loop."""
        tensor, layout = epilogue.target.source, self.fragments.get(epilogue.accumulator)
        if layout is None:
            return f"`{epilogue.accumulator.name}` has no layout from a GEMM; store it with T.copy"
        values = self.compilation.scratch(f"{tensor.name}_values", layout.shape, ir.dtype_of(tensor), "fragment")
        self.fragments[values], source = layout, ir.whole(values)
        binds, target, is_inside, facts = regions.with_known_start(epilogue.target, facts)
        is_whole = ir.all_of([epilogue.is_whole, is_inside])
        copy = self.outputs.why_unstaged(source, target, facts) or self.staged(source, target)
        if isinstance(copy, str):
            return copy
        self.compilation.record(values, layout, f"it follows `{epilogue.accumulator.name}`")
        staged = [ir.allocate(values, layout=layout), epilogue.into(values), copy]
        return [binds, ir.if_then(is_whole, staged, epilogue.loop.stmt())]

    def staged(self, source: ir.Region, target: ir.Region) -> ir.Body | str:
        if self.compilation.economy.no_staging:
            return "the kernel would not fit shared memory with a tile to stage it in"
        (rows, columns), dtype = ir.static_shape(source.source), ir.dtype_of(target)
        bits, persistent = ir.dtypes.bits(dtype), self.kernel.options.persistent
        room = self.room if persistent else max(min(self.room, _MOST_ADDED), self.in_stages)  # Stages can be reused.
        width, slots = columns, 1
        if (size := rows * columns * bits // 8) > room:
            slots = 2
            fitting = (row * 8 // bits for row in self.bulk.staging_rows if slots * rows * row <= room)
            width = next((each for each in fitting if columns % (slots * each) == 0), 0)
            # Pieces may need a conversion, for which a block with promised neighbours has no room.
            if not width or budgets.hint_line(self.kernel, "min_blocks"):
                return f"staging it takes {size} bytes of shared memory, and only {max(room, 0)} are spare"
        if persistent:
            self.room -= slots * rows * width * bits // 8
        else:
            self.in_stages -= slots * rows * width * bits // 8
        tile = self.compilation.scratch(f"{target.source.name}_staging", [slots, rows, width], dtype, "shared")
        layout = self.bulk.staging_layout((slots, rows, width), dtype)
        self.compilation.record(tile, layout, f"{self.bulk.name} stores the result from it")
        self.declarations.append(ir.allocate(tile, layout=layout, managed=True))
        piece = ir.var("piece") if slots > 1 else ir.const(0)
        slot, column = ir.floormod(piece, slots), ir.mul(piece, width)

        def store(first: int, count: int) -> ir.Stmt:
            extents = ir.extents(target)
            for axis, extent in zip(regions.long_axes(target), (count, width), strict=True):
                extents[axis] = extent
            there = ir.region(target.source, regions.element(target, [first, column]), extents)
            return ops.BULK_COPY.stmt(ir.region(tile, [slot, first, 0], [1, count, width]), there, automatic=True)

        until_free: list[ir.Body] = [ops.SYNC_THREADS.stmt()]
        stores: list[ir.Body] = [ops.SYNC_THREADS.stmt(), store(0, rows)]
        pending, by_rows = slots - 1, self.by_rows(source.source, width) if persistent else None
        if by_rows:
            groups = by_rows.extent(THREAD) // self.group
            bands = [range(group * _BAND, rows, groups * _BAND) for group in range(groups)]
            until_free = [self.in_group(group, until_free) for group in range(groups)]
            stores = [
                self.in_group(group, [ops.SYNC_THREADS.stmt(), [store(first, _BAND) for first in firsts]])
                for group, firsts in enumerate(bands)
            ]
            pending *= len(bands[0])
        held = ir.region(tile, [slot, 0, 0], [1, rows, width])
        steps = [
            [self.bulk.wait(pending), until_free] if persistent or slots > 1 else None,
            ops.COPY.stmt(ir.region(source.source, [0, column], [rows, width]), held, layout=by_rows),
            stores,
        ]
        return ir.loop(piece, columns // width, steps, ir.ForKind.UNROLLED) if slots > 1 else steps

    def by_rows(self, fragment: ir.Buffer, width: int) -> Layout | None:
        """The layout of `width` columns of a fragment, if the consumers' warp groups take bands of its rows in turn."""
        layout, threads = self.fragments.get(fragment), self.kernel.options.consumers
        if layout is None or layout.replicas or layout.extent(THREAD) != threads or threads <= self.group:
            return None
        rows, columns = layout.shape
        row, column = np.indices((rows, columns), sparse=True)
        in_turn = layout.position(THREAD, [row, column]) // self.group == row // _BAND % (threads // self.group)
        if rows % (threads // self.group * _BAND) or not np.all(in_turn):
            return None
        part = transfer.pull(layout, transfer.IndexMap(list), (rows, width), 1, fill=False)
        return part if part and not part.replicas and transfer.is_local(part, transfer.IndexMap(list), layout) else None

    def in_group(self, number: int, body: ir.Body) -> ir.Stmt:
        return ir.ThreadGroup(number * self.group, self.group, body).stmt()
