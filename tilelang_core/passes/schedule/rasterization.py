"""Rasterization: which block computes which tile, and in what order. No result depends on it.

    tile (bx, by)      becomes      tile in_panels(by * width + bx)

Tiles go in panels, so that blocks which run together share what they load through L2. Where their work differs, the
longest go first. A block that fills a whole multiprocessor takes many tiles instead: see `persistence`.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from ... import ir
from ...ir import Effect, ops
from ..analysis import loads, producers
from ..analysis.grids import GridDependence
from ..building import allocations
from ..building.tile_order import Walk, in_panels, tile_body, walk
from ..driver import Compilation
from . import multicast, persistence, split_k

_PANEL = 16
_FEW_WAVES = 8
_MOST_TILES = 2**30


def schedule_blocks(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Orders the tiles for the cache and for balance, splits a last wave, and makes large blocks persistent."""

    def visit(stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if (kernel := ir.Kernel.of(stmt)) is None:
            return None
        result = _scheduled(kernel, facts.in_kernel(kernel), compilation)
        if isinstance(result, split_k.Split):
            return [result.host, result.first.stmt(), result.second]
        return stmt if result is kernel else result.stmt()

    return ir.with_body(func, ir.rewrite_knowing(func.body, compilation.facts(), visit))


def _scheduled(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel | split_k.Split:
    plan = producers.plan(kernel, facts, compilation)
    if reason := _why_order_matters(kernel):
        if kernel.options.panel:
            compilation.warn(f"T.use_swizzle is ignored: {reason}")
        if persistence.would_pay(plan, kernel, compilation):
            persistence.decline(kernel, reason, compilation)
        return kernel
    grid, uses, panel = [ir.expr(size) for size in kernel.grid], GridDependence(kernel), kernel.options.panel or 0
    best_panel = _PANEL if isinstance(plan, producers.ProducerPlan) and uses.loads_cross() else 0
    stays = persistence.would_pay(plan, kernel, compilation) and persistence.is_possible(kernel, plan, compilation)
    if isinstance(plan, producers.ProducerPlan) and not uses.uneven:
        if even := _even(kernel, plan, max(panel, best_panel), stays, facts, compilation):
            return even
    elif stays:
        if folded := persistence.folded(kernel, uses, compilation):
            return folded
        is_small = persistence.waves(kernel, compilation) <= _FEW_WAVES
        if uses.is_sloped and is_small and (growth := uses.growth()):
            return _longest_first(kernel, growth > 0, compilation)
    if (panel or best_panel) and ir.as_int(grid[0]) != 1 and ir.as_int(grid[1]) != 1:
        number = ir.add(ir.mul(kernel.blocks[1], grid[0]), kernel.blocks[0])
        narrow = 0 if kernel.options.panel_order == "column" else 1
        return _renumbered(kernel, dict(enumerate(in_panels(number, grid, narrow, panel or best_panel))))
    if uses.is_sloped and ir.calls(kernel.body, ops.GEMM) and uses.growth() > 0:
        compilation.remark("later blocks run more iterations, so the grid's first axis is walked backwards")
        return _renumbered(kernel, {0: ir.sub(ir.sub(grid[0], 1), kernel.blocks[0])})
    return kernel


def _even(
    kernel: ir.Kernel, plan: producers.ProducerPlan, panel: int, stays: bool, facts: ir.Facts, compilation: Compilation
) -> ir.Kernel | split_k.Split | None:
    """For tiles that all take as long, and are walked first along the axis on which blocks pair up."""
    paired, note = None, ""
    if persistence.would_pay(plan, kernel, compilation):
        kernel, paired, note = multicast.pair_blocks(kernel, plan, GridDependence(kernel), compilation)
    narrow = int(bool(panel) and kernel.options.panel_order != "column") if paired is None else paired
    order = walk(kernel, narrow, allocations.round_up(panel, 2))
    split = split_k.split(GridDependence(kernel), order, facts, compilation)
    if stays and split:
        split.first = persistence.persistent(split.first, plan, lambda item: {0: item}, note, compilation)
    elif stays:
        return persistence.persistent(kernel, plan, order, note, compilation)
    elif paired is not None:
        compilation.remark(note)
        return split or _in_a_row(kernel, order)
    return split


def _in_a_row(kernel: ir.Kernel, order: Walk) -> ir.Kernel:
    """The kernel on a grid of one axis."""
    blocks, tiles = (ir.var("tile"), ir.var("_by"), ir.var("_bz")), functools.reduce(ir.mul, map(ir.expr, kernel.grid))
    grid = (tiles, ir.const(1), ir.const(1))
    return dataclasses.replace(kernel, blocks=blocks, grid=grid, body=tile_body(kernel, order(blocks[0])))


def _why_order_matters(kernel: ir.Kernel) -> str | None:
    if call := loads.first_call(kernel.body, Effect.WAITS_FOR_BLOCKS | Effect.EXTERNAL):
        return f"blocks may wait for one another, in {call}"
    if loops := ir.find(kernel.body, ir.While):
        return f"blocks may wait for one another, in the while loop at line {ir.location(loops[0].span)[1]}"
    if kernel.options.cluster:
        return "the kernel has clusters of its own"
    is_narrow = all(ir.dtype_of(ir.expr(each)) == "int32" for each in (*kernel.grid, *kernel.blocks))
    if not is_narrow or math.prod(ir.as_int(size) or 1 for size in kernel.grid) >= _MOST_TILES:
        return "the blocks may be too many to number in 32 bits"
    return None


def _longest_first(kernel: ir.Kernel, backwards: bool, compilation: Compilation) -> ir.Kernel:
    """In a small grid every long tile starts before any shorter one, so that the short ones fill the gaps."""
    (x, y, z), (width, height, depth) = kernel.blocks, map(ir.expr, kernel.grid)
    number, others = ir.add(x, ir.mul(width, ir.add(y, ir.mul(height, z)))), ir.mul(height, depth)
    compilation.remark("blocks differ in their iterations, so the longest of the whole grid start first")
    rank, across = ir.floordiv(number, others), ir.floormod(number, others)
    along = ir.sub(ir.sub(width, 1), rank) if backwards else rank
    return _renumbered(kernel, {0: along, 1: ir.floormod(across, height), 2: ir.floordiv(across, height)})


def _renumbered(kernel: ir.Kernel, indices: dict[int, ir.Expr]) -> ir.Kernel:
    return dataclasses.replace(kernel, body=tile_body(kernel, indices))
