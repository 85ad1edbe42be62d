"""Persistent kernels: one block on each multiprocessor takes tile after tile. `schedule_blocks` applies this.

    grid(tiles): body(block)      becomes      grid(workers): for tile in block, block + workers, ...: body(tile)

Its producer then loads the next tile while the consumers store the last, which a second resident block would
otherwise make up for.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeGuard

from ... import ir
from ...ir import ops
from ..analysis import budgets, loads
from ..analysis.grids import GridDependence
from ..analysis.producers import ProducerPlan
from ..building.tile_order import Walk, multiprocessors_of, tile_body
from ..driver import Compilation

_LEAST_STAGING = 32768  # Shared memory that a persistent kernel keeps free for its output.
#: The block indices of a tile, by axis, from the number of its item and its place within that item.
_Locate = Callable[[ir.Expr, ir.Expr], dict[int, ir.Expr]]


def waves(kernel: ir.Kernel, compilation: Compilation) -> float:
    """The tiles for each multiprocessor; infinite if only a launch knows. It guides choices: a launch asks the card."""
    tiles = math.prod(ir.as_int(size) or math.inf for size in kernel.grid)
    return tiles / (compilation.target.tuned_for or compilation.target.multiprocessors)


def would_pay(plan: ProducerPlan | str | None, kernel: ir.Kernel, compilation: Compilation) -> TypeGuard[ProducerPlan]:
    """Whether a kernel has GEMMs and a producer, and no second block beside it to fill the time between its tiles."""
    if not isinstance(plan, ProducerPlan) or compilation.configs.get("tile.disable_persistent"):
        return False
    is_alone = budgets.fills_multiprocessor(kernel, plan.bytes, plan.family, compilation.target)
    return is_alone and bool(ir.calls(kernel.body, ops.GEMM)) and not ir.has_jump(kernel.body)


def decline(kernel: ir.Kernel, reason: str, compilation: Compilation) -> None:
    """Nothing is lost if there is a multiprocessor for every tile."""
    if waves(kernel, compilation) > 1:
        compilation.remark(f"one block fills a multiprocessor, but the kernel is not made persistent: {reason}")


def is_possible(kernel: ir.Kernel, plan: ProducerPlan, compilation: Compilation) -> bool:
    """Whether a block can keep its stages while it stores. If not, that leaves a remark."""
    gemms = [ir.attrs(call) for call in ir.calls(kernel.body, ops.GEMM)]
    if len(gemms) > 1 and any(gemm.warps[1] != 1 for gemm in gemms):
        reason = "it has several GEMMs, and warps divide the columns of one; try T.GemmWarpPolicy.FullRow"
    elif (short := _LEAST_STAGING - budgets.spare_bytes(kernel, compilation.target, plan.stages)) > 0:
        reason = f"it needs {short} more bytes of shared memory for its output; use fewer stages or smaller tiles"
    else:
        return True
    decline(kernel, reason, compilation)
    return False


def persistent(kernel: ir.Kernel, plan: ProducerPlan, walk: Walk, note: str, compilation: Compilation) -> ir.Kernel:
    """The kernel as a loop over tiles that all take as long."""
    compilation.remark(
        f"one block fills a multiprocessor, so each is persistent and takes tile after tile{note and '; '}{note}"
    )
    tiles = functools.reduce(ir.mul, map(ir.expr, kernel.grid))
    return _deepened(_tile_loop(kernel, tiles, 1, lambda item, _: walk(item), compilation), plan, compilation)


def folded(kernel: ir.Kernel, uses: GridDependence, compilation: Compilation) -> ir.Kernel | None:
    """Work that grows or shrinks along the first axis is evened out by pairing tiles from its two ends."""
    grid = [ir.expr(size) for size in kernel.grid]
    if reason := _why_not_folded(kernel, uses, compilation):
        decline(kernel, f"its tiles differ in their iterations, {reason}", compilation)
        return None
    half = ir.floordiv(grid[0], 2)

    def locate(item: ir.Expr, side: ir.Expr) -> dict[int, ir.Expr]:
        near, rest = ir.floormod(item, half), ir.floordiv(item, half)
        return {
            0: ir.select(ir.eq(side, 0), ir.sub(ir.sub(grid[0], 1), near), near),
            1: ir.floormod(rest, grid[1]),
            2: ir.floordiv(rest, grid[1]),
        }

    compilation.remark(
        "one block fills a multiprocessor, so each is persistent and takes tiles in pairs, a long one with a short one"
    )
    return _tile_loop(kernel, functools.reduce(ir.mul, [half, *grid[1:]]), 2, locate, compilation)


def _why_not_folded(kernel: ir.Kernel, uses: GridDependence, compilation: Compilation) -> str | None:
    """Pairs of tiles all take as long, so a last wave that is partly empty costs as much as a full one."""
    if not uses.is_sloped:
        return "and can be evened out only if those follow from the first block index, by arithmetic alone"
    if (ir.as_int(kernel.grid[0]) or 1) % 2:
        return "and can be evened out only if the grid's first axis has an even, constant size"
    rounds = waves(kernel, compilation) / 2
    if compilation.configs.get("tile.fold", rounds < math.inf and rounds >= 0.9 * math.ceil(rounds)):
        return None
    if "tile.fold" in compilation.configs:
        return "and `tile.fold` is off"
    return "and pairing long ones with short ones may leave much of the last wave empty; `tile.fold` does it anyway"


def _tile_loop(kernel: ir.Kernel, items: ir.Expr, each: int, locate: _Locate, compilation: Compilation) -> ir.Kernel:
    """One block a multiprocessor, each taking `each` tiles of every item that falls to it."""
    multiprocessors = multiprocessors_of(compilation)
    cluster = math.prod(kernel.options.cluster or ())
    workers = ir.minimum(items, ir.mul(ir.floordiv(multiprocessors, cluster), cluster))
    worker, turn, item = ir.var("worker"), ir.var("turn"), ir.var("item")
    body = [
        ir.bind(item, ir.add(worker, ir.mul(ir.floordiv(turn, each), workers))),
        tile_body(kernel, locate(item, ir.floormod(turn, each))),
    ]
    loop = ir.loop(turn, ir.mul(ir.ceildiv(ir.sub(items, worker), workers), each), body, rolled=True)
    blocks, grid = (worker, ir.var("_by"), ir.var("_bz")), (workers, ir.const(1), ir.const(1))
    return dataclasses.replace(kernel.with_options(persistent=True), blocks=blocks, grid=grid, body=loop)


def _deepened(kernel: ir.Kernel, plan: ProducerPlan, compilation: Compilation) -> ir.Kernel:
    """A GEMM left in flight holds a stage back. If the memory is idle anyway, one more stage makes up for it."""
    loops, gemms = loads.pipelined(kernel.body), ir.calls(kernel.body, ops.GEMM)
    if len(loops) != 1 or len(gemms) != 1 or not ir.attrs(gemms[0]).background or compilation.economy.no_staging:
        return kernel
    (loop,), more = loops, {tile: stages + 1 for tile, stages in plan.stages.items()}
    if (stages := loads.stages_of(loop)) < 2 or budgets.spare_bytes(kernel, compilation.target, more) < _LEAST_STAGING:
        return kernel
    compilation.remark(f"shared memory is spare, so the {stages} stages get one more for the GEMM in flight", loop.span)
    with ir.at(loop.span):
        deeper = ir.loop(loop.loop_var, loop.extent, loop.body, stages=stages + 1)
    return dataclasses.replace(kernel, body=ir.rewrite(kernel.body, {loop: deeper}.get))
