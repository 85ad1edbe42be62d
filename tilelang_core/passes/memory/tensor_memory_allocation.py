"""Tensor memory allocation: each tile gets its columns, and the block takes them all at its start and frees them last.

    C = tmem(128, 64); ...   ->   first warp: alloc(64 columns); barrier; C at column 0; ...; barrier; first warp: free

A GEMM that the program does not wait for itself gets a barrier here, once the schedules have treated it as plain work.
"""

from __future__ import annotations

from ... import ir
from ...hardware.tensor_memory import TensorMemory
from ...ir import ops
from ...layout.algebra import REGISTER, THREAD, Layout
from ..analysis.tensor_memory import is_paired
from ..building import allocations
from ..driver import Compilation, kernel_pass

_HALF = 16  # A tile that takes only the first lanes of each warp leaves room for another this many lanes on.


@kernel_pass
def plan_tensor_memory(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Gives each tile in tensor memory its columns, and has the block allocate and free them."""
    family = TensorMemory.of(compilation.target)
    if family is None or not allocations.declared(kernel.body, "tmem"):
        return kernel.body
    body = _with_waits(allocations.without_unused(kernel.body), compilation)
    if not (tiles := allocations.layouts(body, "tmem")):
        return body
    offsets, used = _place(tiles, body)
    if used > family.columns:
        lines = [f"this kernel needs {used} columns of tensor memory, and {compilation.target} has {family.columns}:"]
        for tile, layout in tiles.items():
            lines.append(f"    {tile.name}: {_columns(tile, layout)} columns, line {ir.location(tile.span)[1]}")
        raise ir.error("\n".join(lines), "use smaller tiles, or one tile for several purposes", next(iter(tiles)).span)
    options = {"columns": max(family.least_columns, 1 << (used - 1).bit_length()), "pair": is_paired(body)}
    with ir.at(next(iter(tiles)).span):
        slot, start = compilation.scratch("tmem_slot", [1], "int32", "shared"), ir.var("tmem_start")
        barrier = ops.SYNC_CLUSTER.stmt() if options["pair"] else ops.SYNC_THREADS.stmt()
        fenced = [ops.TCGEN05_FENCE.stmt(before=True), barrier, ops.TCGEN05_FENCE.stmt()]
        warp = compilation.target.warp_size
        return [
            ir.allocate(slot),
            ir.ThreadGroup(0, warp, ops.TCGEN05_ALLOC.stmt(ir.whole(slot), **options)).stmt(),
            fenced,
            ir.bind(start, ir.load(slot, [0])),
            allocations.annotate(body, {tile: {"offset": offset} for tile, offset in offsets.items()}),
            fenced,
            ir.ThreadGroup(0, warp, ops.TCGEN05_FREE.stmt(start, **options)).stmt(),
        ]


def _columns(tile: ir.Buffer, layout: Layout) -> int:
    return -(-layout.extent(REGISTER) * ir.dtypes.bits(ir.dtype_of(tile)) // 32)


def _place(tiles: dict[ir.Buffer, Layout], body: ir.Stmt) -> tuple[dict[ir.Buffer, int], int]:
    """The address of each tile, and the columns used. A GEMM's two tiles in tensor memory must have the same lanes."""
    gemms = [call.args for call in ir.calls(body, ops.TMEM_GEMM) if call.args[0].source in tiles]
    tied = {operand.source for a, _, c, *_ in gemms for operand in (a, c)}
    halves = [tile for tile, layout in tiles.items() if layout.on(THREAD)[0].size == _HALF]
    offsets, ends = {}, {0: 0, _HALF: 0}
    for tile in sorted(tiles, key=lambda tile: (tile in halves, tile not in tied, -_columns(tile, tiles[tile]))):
        columns = _columns(tile, tiles[tile])
        lane = min(ends, key=ends.__getitem__) if tile in halves and tile not in tied else 0
        column = allocations.round_up(ends[lane], min(32, 1 << (max(columns, 4) - 1).bit_length()))
        offsets[tile] = lane << 16 | column
        ends |= dict.fromkeys([lane] if tile in halves else ends, column + columns)
    return offsets, max(ends.values())


def _with_waits(body: ir.Stmt, compilation: Compilation) -> ir.Stmt:
    """Each synchronous GEMM as an asynchronous one, between a barrier of its threads and their wait for it."""
    declarations: list[ir.Stmt] = []

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is not ops.TMEM_GEMM or ir.attrs(stmt).asynchronous:
            return None
        name = ir.args(stmt)[2].source.name
        done = compilation.scratch(f"{name}_done", [1], "uint64", "barrier")
        phase = compilation.scratch(f"{name}_phase", [1], "int32", "var")
        declarations.extend([ir.allocate(done, counts=[1]), ir.allocate(phase), ir.store(phase, [0], 0)])
        return [
            ops.SYNC_THREADS.stmt(),  # No thread may still be waiting for the phase before.
            stmt,
            ops.TMEM_COMMIT.stmt(ir.whole(done)),
            ops.MBARRIER_WAIT.stmt(ir.whole(done), ir.load(phase, [0])),
            ir.store(phase, [0], ir.sub(1, ir.load(phase, [0]))),
        ]

    body = ir.rewrite(body, visit)
    return ir.seq(declarations, body)
