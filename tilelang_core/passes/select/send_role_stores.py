"""Bulk copies for the tiles that a lone warp stores. Its threads would take longer than the others do to make them.

    with threads(480 :+ 32):             with threads(480 :+ 32):
        copy(tile, Out[k])      ->           wait until earlier stores have landed; bulk_copy(tile, Out[k])
                                             wait until the tile has been read

The store may still be on its way after the copy. So only that warp may use the tensor, and it waits before each use.
"""

from __future__ import annotations

from collections import defaultdict

from ... import ir
from ...hardware.copies import BulkCopies
from ...ir import Effect, ops
from ..analysis.fragment_owners import leaves
from ..analysis.ordering import synchronizes_by_hand
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass

#: With one of these a kernel may count on its stores having landed, or counts groups of bulk stores itself.
_OBSTACLES = Effect.PUBLISHES | Effect.EXTERNAL | Effect.AWAITS_BULK_COPIES | Effect.COMMITS_BULK_COPIES
_LEAST_BYTES = 4096


@kernel_pass
def send_role_stores(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Stores a lone warp's large shared tiles by bulk copies, in a kernel that gives its warps roles."""
    bulk, body = BulkCopies.of(compilation.target), ir.seq(kernel.body)
    if not bulk or not synchronizes_by_hand(kernel, compilation) or ir.calls_that_may(body, _OBSTACLES):
        return body
    if kernel.options.cluster or compilation.variant.aliased or ir.calls(compilation.func.body, ops.FROM_ADDRESS):
        return body
    storage, layouts = ir.Storage(body), allocations.layouts(body, "shared")
    own, sent = _tensors_of_one_warp(kernel, storage, compilation.target.warp_size), set[ir.Buffer]()

    def send(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if not _is_large_store(stmt) or (tensor := storage.of(ir.args(stmt)[1].source)) not in own:
            return None
        tile, given = ir.args(stmt)
        binds, target, is_inside, here = regions.with_known_start(given, here)
        if bulk.refusal(ops.COPY.stmt(tile, target, **ir.attrs(stmt).given), layouts, here, compilation):
            return stmt
        sent.add(tensor)
        compilation.remark(f"one warp stores this tile, so {bulk.name} does it")
        by_engine = [ops.BULK_COPY.stmt(tile, target), bulk.wait(0), ops.SYNC_THREADS.stmt()]
        return [binds, ir.if_then(is_inside, by_engine, stmt)]

    def after_landing(stmt: ir.Stmt) -> ir.Body:
        if not ir.is_collective(stmt):
            return None
        landed = [ops.BULK_WAIT.stmt(pending=0), ops.FENCE.stmt(kind="proxy_global"), ops.SYNC_THREADS.stmt()]
        return [landed if storage.written(stmt) & sent else None, stmt]

    return ir.rewrite(ir.rewrite_knowing(body, facts, send), after_landing)


def _is_large_store(stmt: ir.Stmt) -> bool:
    if ir.op_of(stmt) is not ops.COPY or ir.attrs(stmt).combiner:
        return False
    tile, target = ir.args(stmt)
    is_store = (ir.scope_of(tile.source), ir.scope_of(target.source)) == ("shared", "global")
    return is_store and regions.is_static(tile) and regions.bytes_of(tile) >= _LEAST_BYTES


def _tensors_of_one_warp(kernel: ir.Kernel, storage: ir.Storage, lanes: int) -> set[ir.Buffer]:
    """Those that nothing reads, and that only the tile work of one and the same warp writes."""
    writers: dict[ir.Buffer, set[tuple[int, int] | None]] = defaultdict(set)
    for stmt, group, is_collective in leaves(ir.seq(kernel.body), (0, kernel.threads)):
        is_by_warp = is_collective and group[1] == lanes < kernel.threads and group[0] % lanes == 0
        for tensor in storage.written(stmt):
            writers[tensor].add(group if is_by_warp and not ir.calls(stmt, ops.BULK_COPY) else None)
    alone = {tensor for tensor, groups in writers.items() if len(groups) == 1 and None not in groups}
    return alone - storage.read(kernel.body)
