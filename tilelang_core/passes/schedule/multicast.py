"""Multicast: where L2 is the limit, two large blocks that load the same tile form a cluster and load half each.

copy(A[by, k], tile)      becomes      copy(A[by, k], tile, multicast=True), in a cluster of blocks bx and bx + 1
"""

from __future__ import annotations

import dataclasses
import math

from ... import ir
from ...ir import ops
from ..analysis import loads, tile_loads
from ..analysis.grids import GridDependence
from ..analysis.producers import ProducerPlan
from ..building import allocations
from ..driver import Compilation

_MANY_TILES = 128


def pair_blocks(
    kernel: ir.Kernel, plan: ProducerPlan, uses: GridDependence, compilation: Compilation
) -> tuple[ir.Kernel, int | None, str]:
    """The kernel with its shared loads marked, the axis on which blocks pair up, and what a remark should say of it."""
    if not compilation.has("multicast"):
        return kernel, None, f"{compilation.target} has no multicast" * bool(compilation.configs.get("tile.multicast"))
    even = [axis for axis in (0, 1) if (ir.as_int(kernel.grid[axis]) or 1) % 2 == 0]
    choices = [(axis, _shared_loads(kernel, plan, uses, axis, compilation)) for axis in even]
    axis, shared = max(choices, key=lambda choice: sum(map(tile_loads.loaded_bytes, choice[1])), default=(0, []))
    is_large = math.prod(ir.as_int(size) or 1 for size in kernel.grid) >= _MANY_TILES
    # In a large grid, L2 limits the loads of rows that straddle cache lines, and delays the threads' own loads.
    straddles = any(_straddles_lines(ir.args(copy)[0].source, compilation) for copy in shared)
    strained = is_large and (straddles or _threads_load_too(kernel))
    asked = compilation.configs.get("tile.multicast")
    if shared and compilation.configs.get("tile.multicast", strained):
        marked = {copy: _marked(copy) for copy in shared}
        kernel = dataclasses.replace(kernel, body=ir.rewrite(kernel.body, marked.get))
        paired = kernel.with_options(cluster=(2, 1, 1), multicast=True)
        return paired, axis, "pairs of blocks share their common loads by multicast"
    if not asked and not (asked is None and is_large and uses.loads_cross()):
        return kernel, None, ""
    reason = "no tile that two neighbours both load, in the same iterations, can be halved"
    if shared:
        reason = "it pays only where rows straddle cache lines, or the loop's arithmetic reads tensors too"
    elif not even:
        reason = "neither of the grid's first two axes has an even, constant size"
    return kernel, None, f"there is no multicast, since {reason}"


def _marked(copy: ir.Stmt) -> ir.Stmt:
    with ir.at(copy.span):
        return ops.COPY.stmt(*ir.args(copy), **ir.attrs(copy).given, multicast=True)


def _threads_load_too(kernel: ir.Kernel) -> bool:
    """Whether a loop of one GEMM reads tensors in its arithmetic, as it would its scales."""
    loops = [loop for loop in loads.pipelined(kernel.body) if len(ir.calls(loop, ops.GEMM)) == 1]
    steps = (stmt for loop in loops for stmt in ir.statements(loop.body) if ir.ParallelLoop.of(stmt))
    arithmetic = [stmt for stmt in steps if tile_loads.loaded_tile(stmt) is None]
    return any(each.scope == "global" and each.reads for each in ir.accesses(arithmetic))


def _straddles_lines(tensor: ir.Buffer, compilation: Compilation) -> bool:
    pitch = (ir.as_int(ir.strides_of(tensor)[-2]) or 0) * ir.dtypes.bits(ir.dtype_of(tensor))
    return pitch % (8 * compilation.target.cache_line_bytes) != 0


def _shared_loads(
    kernel: ir.Kernel, plan: ProducerPlan, uses: GridDependence, axis: int, compilation: Compilation
) -> list[ir.Stmt]:
    """The pipelined loads that two neighbours along an axis both make. They must run in step."""
    control = [expr for stmt in plan.kept if ir.blocks_of(stmt) for expr in ir.own_exprs(stmt)]
    if axis in uses.axes(control):
        return []
    layouts, found = allocations.layouts(kernel.body, "shared"), []
    for filling, *others in plan.streams.values():
        copy, *more = filling.copies
        is_common = not others and not more and filling.loop is not None and axis not in uses.axes(copy)
        if is_common and plan.family.can_halve(copy, layouts, filling.facts, compilation):
            found.append(copy)
    return found
