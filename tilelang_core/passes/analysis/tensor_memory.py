"""What several passes ask about a kernel's use of tensor memory."""

from __future__ import annotations

from ... import ir
from ...ir import ops


def is_paired(body: ir.Body) -> bool:
    """Whether two blocks work on their tensor memory together."""
    return any(ir.attrs(call).pair for call in ir.calls(body, ops.TMEM_GEMM, ops.TMEM_SCALES, ops.TMEM_COMMIT))


def operands_until(body: ir.Stmt) -> dict[ir.Buffer, ir.Stmt | None]:
    """The shared tiles that the tensor cores read in the background, each with the statement by which they have surely
    finished, if there is one: the whole block's read of the only accumulator, after the last mention of the tile."""
    storage, stmts = ir.Storage(body), ir.statements(body)
    started = [call for call in ir.calls(body, ops.TMEM_GEMM) if ir.attrs(call).asynchronous]
    until: dict[ir.Buffer, ir.Stmt | None] = {}
    for tile in storage.read([*started, *ir.calls(body, ops.TMEM_SCALES)]):
        if ir.scope_of(tile) != "shared":
            continue
        readers = [access for access in ir.accesses(body) if access.reads and storage.of(access.buffer).same_as(tile)]
        results = [ir.args(access.call)[2] if access.op is ops.TMEM_GEMM else None for access in readers]
        last = max(at for at, stmt in enumerate(stmts) if tile in storage.touched(stmt))
        reads = (stmt for stmt in stmts[last + 1 :] if ir.op_of(stmt) is ops.TMEM_COPY)
        until[tile] = next((each for each in reads if all(_covers(ir.args(each)[0], c) for c in results)), None)
    return until


def _covers(read: ir.Region, result: ir.Region | None) -> bool:
    whole = ir.static_shape(read.source) == tuple(map(ir.as_int, ir.extents(read)))
    return whole and result is not None and read.source.same_as(result.source)
