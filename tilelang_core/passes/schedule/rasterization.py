"""Which block computes which tile, and in what order. No result depends on it.

Tiles go in panels, so that blocks which run together share what they load through L2. A kernel that fills a whole
multiprocessor becomes persistent: one block on each takes tile after tile, and its producer loads the next while the
consumers store the last. Where L2 is the limit, two that load the same data form a cluster and load half each.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis import loads, tma
from ..building import allocations
from ..driver import Compilation, kernel_pass
from . import warp_specialization

_PANEL = 16
_MANY_TILES = 128
_MULTIPROCESSORS = 132  # Of an H100 or H200. It only guides choices: a persistent kernel asks the card.
_FEW_WAVES = 8
_LINE_BITS = 1024
_LEAST_STAGING = 32768  # Shared memory that a persistent kernel keeps free for its output.
#: The block indices of a tile, by axis, from the number of its item and its place within that item.
_Locate = Callable[[ir.Expr, ir.Expr], dict[int, ir.Expr]]


@kernel_pass
def schedule_blocks(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Orders the tiles for the cache and for balance, and makes a block that fills its multiprocessor persistent."""
    grid = [ir.expr(size) for size in kernel.grid]
    if not _can_reorder(kernel):
        return kernel
    uses = _Dependence(kernel)
    plan = warp_specialization.plan(kernel, facts, compilation)
    varying = sorted(uses.axes([_when_running(extent) for extent in uses.extents]))
    panel = kernel.options.get("panel") or (_PANEL if plan and uses.loads_cross() else 0)
    may_persist = not compilation.configs.get("tile.disable_persistent")
    if plan and may_persist and _fills_multiprocessor(kernel, plan, compilation):
        if not varying:
            panel = max(panel, _PANEL) if uses.loads_cross() else panel
            return _deepened(_persistent(kernel, plan, uses, panel, compilation), plan, compilation)
        if varying == [0] and uses.is_plain:
            if (ir.as_int(grid[0]) or 1) % 2 == 0 and compilation.configs.get("tile.fold", _pairs_fill_the_card(grid)):
                return _folded(kernel, compilation)
            is_small = math.prod(ir.as_int(size) or math.inf for size in grid) <= _FEW_WAVES * _MULTIPROCESSORS
            if is_small and (growth := uses.growth()):
                return _longest_first(kernel, growth > 0, compilation)
    if panel and ir.as_int(grid[0]) != 1 and ir.as_int(grid[1]) != 1:
        number = ir.add(ir.mul(kernel.blocks[1], grid[0]), kernel.blocks[0])
        narrow = 0 if kernel.options.get("panel_order") == "column" else 1
        return _renumbered(kernel, dict(enumerate(_in_panels(number, grid, narrow, panel))))
    if varying == [0] and uses.is_plain and ir.calls(kernel.body, ops.GEMM) and uses.growth() > 0:
        compilation.remark("later blocks run more iterations, so the grid's first axis is walked backwards")
        return _renumbered(kernel, {0: ir.sub(ir.sub(grid[0], 1), kernel.blocks[0])})
    return kernel


def _pairs_fill_the_card(grid: list[ir.Expr]) -> bool:
    """Pairs of tiles all take as long, so a last wave that is partly empty costs as much as a full one."""
    sizes = [ir.as_int(size) for size in grid]
    if None in sizes:
        return False
    waves = math.prod(size or 1 for size in sizes) / (2 * _MULTIPROCESSORS)
    return waves >= 0.9 * math.ceil(waves)


def _longest_first(kernel: ir.Kernel, backwards: bool, compilation: Compilation) -> ir.Kernel:
    """In a small grid every long tile starts before any shorter one, so that the short ones fill the gaps."""
    (x, y, z), (width, height, depth) = kernel.blocks, map(ir.expr, kernel.grid)
    number, others = ir.add(x, ir.mul(width, ir.add(y, ir.mul(height, z)))), ir.mul(height, depth)
    compilation.remark("blocks differ in their iterations, so the longest of the whole grid start first")
    rank, across = ir.floordiv(number, others), ir.floormod(number, others)
    along = ir.sub(ir.sub(width, 1), rank) if backwards else rank
    return _renumbered(kernel, {0: along, 1: ir.floormod(across, height), 2: ir.floordiv(across, height)})


def _when_running(extent: ir.Expr) -> ir.Expr:
    """A trip count without the test that switches a tile off. Such tiles are few, and do not upset the balance."""
    is_switch = ir.op_of(extent) is ops.IF_THEN_ELSE and ir.as_int(ir.args(extent)[2]) == 0
    return ir.args(extent)[1] if is_switch else extent


def _can_reorder(kernel: ir.Kernel) -> bool:
    """Blocks that may wait for one another keep their order, and so do those too many to number in 32 bits."""
    waits = ir.calls(kernel.body, ops.SYNC_GRID, ops.ATOMIC_LOAD, ops.CALL_EXTERN) or ir.find(kernel.body, ir.While)
    if waits or "cluster" in kernel.options:
        return False
    is_narrow = all(ir.dtype_of(ir.expr(each)) == "int32" for each in (*kernel.grid, *kernel.blocks))
    return is_narrow and math.prod(ir.as_int(size) or 1 for size in kernel.grid) < 2**30


class _Dependence:
    """Which axes of the grid an expression depends on."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.values = {stmt.var: stmt.value for stmt in ir.find(kernel.body, ir.Bind)}
        self.extents = [loop.extent for loop in ir.find(kernel.body, ir.For) if loads.stages_of(loop)]

    def expanded(self, node: Any) -> set[ir.Var]:
        names: set[ir.Var] = set()
        pending = [node]
        while pending:
            for name in ir.variables(pending.pop()) - names:
                names.add(name)
                pending += [self.values[name]] if name in self.values else []
        return names

    def axes(self, node: Any) -> set[int]:
        names = self.expanded(node)
        unknown = any(ir.is_buffer(name) and ir.scope_of(name) in (*ir.PRIVATE, "fragment") for name in names)
        return {
            axis
            for axis, block in enumerate(self.kernel.blocks)
            if (unknown or block in names) and ir.as_int(self.kernel.grid[axis]) != 1
        }

    def loads_cross(self) -> bool:
        """Whether one tile is loaded by a whole row of blocks and another by a whole column, as in a GEMM."""
        copies = [stmt for stmt in ir.walk(self.kernel.body) if loads.loaded_tile(stmt) is not None]
        axes = [self.axes(copy) & {0, 1} for copy in copies]
        return {0} in axes and {1} in axes

    @property
    def is_plain(self) -> bool:
        """Whether the trip counts are arithmetic, not data."""
        return not any(map(ir.is_buffer, self.expanded(self.extents)))

    def growth(self) -> int:
        """How much trip counts rise along the first axis, judged at its start for large run-time sizes."""
        extent = self.extents[0]
        while bound := ir.variables(extent) & self.values.keys():
            extent = ir.substitute(extent, {name: self.values[name] for name in bound})
        known = dict.fromkeys(ir.variables(extent), 2**16)
        try:
            first, later = (ir.tabulate(extent, {**known, self.kernel.blocks[0]: block}) for block in (0, 8))
        except KeyError:
            return 0
        return int(later) - int(first)


def _fills_multiprocessor(kernel: ir.Kernel, plan: warp_specialization.Plan, compilation: Compilation) -> bool:
    """Whether one block at a time is all that fits, and it has room to keep its stages while it stores."""
    limit = compilation.target.shared_bytes
    registers = warp_specialization.registers_needed(kernel, kernel.threads) * (kernel.threads + 128)
    alone = (2 * plan.bytes > limit or registers > 49152) and kernel.options.get("min_blocks", 1) == 1
    alone = alone and not warp_specialization.is_budgeted_for_two(kernel, plan, compilation)
    products = [ir.attrs(call) for call in ir.calls(kernel.body, ops.GEMM)]
    by_rows = bool(products) and all(options["warps"][1] == 1 for options in products)
    simple = by_rows or len(products) == 1
    return alone and simple and _spare_bytes(kernel, plan, compilation) >= 0 and not ir.has_jump(kernel.body)


def _spare_bytes(kernel: ir.Kernel, plan: warp_specialization.Plan, compilation: Compilation) -> int:
    """The shared memory that a persistent kernel has left, with its stages, its other tiles and its output all live."""
    tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
    others = sum(ir.bytes_of(buffer) for buffer in tiles if buffer not in plan.streams)
    return compilation.target.shared_bytes - plan.bytes - others - _LEAST_STAGING - 1024


def _deepened(kernel: ir.Kernel, plan: warp_specialization.Plan, compilation: Compilation) -> ir.Kernel:
    """A product left in flight holds a stage back. If the memory is idle anyway, one more stage makes up for it."""
    loops = [loop for loop in ir.find(kernel.body, ir.For) if loads.stages_of(loop)]
    products = [ir.attrs(call)["instruction"] for call in ir.calls(kernel.body, ops.GEMM)]
    if len(loops) != 1 or products != ["wgmma"] or (stages := loads.stages_of(loops[0])) < 2:
        return kernel
    if _spare_bytes(kernel, plan, compilation) < sum(map(ir.bytes_of, plan.streams)):
        return kernel
    (loop,) = loops
    compilation.remark(
        f"shared memory is spare, so the {stages} stages get one more for the product in flight", loop.span
    )
    with ir.at(loop.span):
        deeper = ir.loop(loop.loop_var, loop.extent, loop.body, stages=stages + 1)
    return dataclasses.replace(kernel, body=ir.rewrite(kernel.body, {loop: deeper}.get))


def _in_panels(number: ir.Expr, grid: list[ir.Expr], narrow: int, panel: int) -> list[ir.Expr]:
    """The first two block indices of a tile, walking strips that are `panel` wide along the `narrow` axis."""
    size, length = grid[narrow], grid[1 - narrow]
    if (known := ir.as_int(size)) is not None:
        panel = min(panel, known)
    start = ir.mul(ir.floordiv(number, ir.mul(length, panel)), panel)
    within = ir.floormod(number, ir.mul(length, panel))
    width = panel if known is not None and known % panel == 0 else ir.maximum(ir.minimum(ir.sub(size, start), panel), 1)
    indices = [ir.add(start, ir.floormod(within, width)), ir.floordiv(within, width)]
    return indices if narrow == 0 else indices[::-1]


def _tile_body(kernel: ir.Kernel, indices: dict[int, ir.Expr]) -> ir.Body:
    """The body for the tile with these block indices."""
    names = {kernel.blocks[axis]: ir.var(f"{kernel.blocks[axis].name}_tile") for axis in indices}
    binds: list[ir.Body] = []
    for axis, value in indices.items():
        name, size = names[kernel.blocks[axis]], kernel.grid[axis]
        clamped = ir.maximum(ir.minimum(value, ir.sub(size, 1)), 0)  # Only so that later passes see the bounds.
        binds.append(ir.bind(name, clamped))
        binds.append(None if ir.as_int(size) else ops.ASSUME.stmt(ir.lt(name, size)))
    return [binds, ir.substitute(ir.seq(kernel.body), names)]


def _renumbered(kernel: ir.Kernel, indices: dict[int, ir.Expr]) -> ir.Kernel:
    return dataclasses.replace(kernel, body=_tile_body(kernel, indices))


def _tile_loop(
    kernel: ir.Kernel, items: ir.Expr, each: int, locate: _Locate, cluster: int, compilation: Compilation
) -> ir.Kernel:
    """One block a multiprocessor, each taking `each` tiles of every item that falls to it."""
    multiprocessors = next((size for size in compilation.sizes if size.name == ir.MULTIPROCESSORS), None)
    if multiprocessors is None:
        compilation.sizes.append(multiprocessors := ir.var(ir.MULTIPROCESSORS))
    workers = ir.minimum(items, ir.mul(ir.floordiv(multiprocessors, cluster), cluster))
    worker, turn, item = ir.var("worker"), ir.var("turn"), ir.var("item")
    body = [
        ir.bind(item, ir.add(worker, ir.mul(ir.floordiv(turn, each), workers))),
        _tile_body(kernel, locate(item, ir.floormod(turn, each))),
    ]
    turns = ir.mul(ir.ceildiv(ir.sub(items, worker), workers), each)
    options = {**kernel.options, "persistent": True}
    if cluster > 1:
        options.update(cluster=(cluster, 1, 1), multicast=True)
    blocks = (worker, ir.var("_by"), ir.var("_bz"))
    return dataclasses.replace(
        kernel,
        blocks=blocks,
        grid=(workers, ir.const(1), ir.const(1)),
        body=ir.loop(turn, turns, body, rolled=True),
        options=options,
    )


def _persistent(
    kernel: ir.Kernel, plan: warp_specialization.Plan, uses: _Dependence, panel: int, compilation: Compilation
) -> ir.Kernel:
    """The kernel as a loop over tiles, walked first along the axis on which neighbours share most loads."""
    grid = [ir.expr(size) for size in kernel.grid]
    choices = [
        (axis, _shared_loads(kernel, plan, uses, axis, compilation))
        for axis in (0, 1)
        if (ir.as_int(grid[axis]) or 1) % 2 == 0
    ]
    narrow, shared = max(choices, key=lambda choice: sum(choice[1].values()), default=(0, {}))
    if not shared or not compilation.configs.get("tile.multicast", _strains_cache(shared, kernel)):
        narrow, shared = (1 if panel and kernel.options.get("panel_order") != "column" else 0), {}
    marked = ir.rewrite(
        kernel.body,
        lambda stmt: ops.COPY.stmt(*ir.args(stmt), **ir.attrs(stmt), multicast=True) if stmt in shared else None,
    )
    plane = ir.mul(grid[0], grid[1])

    def locate(item: ir.Expr, _: ir.Expr) -> dict[int, ir.Expr]:
        number, layer = ir.floormod(item, plane), ir.floordiv(item, plane)
        if panel:
            x, y = _in_panels(number, grid, narrow, allocations.round_up(panel, 2))
            return {0: x, 1: y, 2: layer}
        return {narrow: ir.floormod(number, grid[narrow]), 1 - narrow: ir.floordiv(number, grid[narrow]), 2: layer}

    pairs = "; pairs of blocks share their common loads by multicast" if shared else ""
    compilation.remark(f"one block fills a multiprocessor, so each stays and takes tile after tile{pairs}")
    return _tile_loop(
        dataclasses.replace(kernel, body=marked), ir.mul(plane, grid[2]), 1, locate, 2 if shared else 1, compilation
    )


def _strains_cache(shared: dict[ir.Stmt, int], kernel: ir.Kernel) -> bool:
    """Whether rows straddle cache lines in a large grid. Only then does L2 limit the loads, and pairing blocks pay."""
    tensors = [ir.args(copy)[0].source for copy in shared]
    pitches = [(ir.as_int(ir.strides_of(tensor)[-2]) or 0) * ir.dtypes.bits(ir.dtype_of(tensor)) for tensor in tensors]
    tiles = math.prod(ir.as_int(size) or 1 for size in kernel.grid)
    return tiles >= _MANY_TILES and any(pitch % _LINE_BITS for pitch in pitches)


def _shared_loads(
    kernel: ir.Kernel, plan: warp_specialization.Plan, uses: _Dependence, axis: int, compilation: Compilation
) -> dict[ir.Stmt, int]:
    """The pipelined loads that two neighbours along an axis both make, with their bytes. They must run in step."""
    control = [expr for stmt in plan.kept if ir.blocks_of(stmt) for expr in ir.own_exprs(stmt)]
    if axis in uses.axes(control):
        return {}
    layouts, found = allocations.layouts(kernel.body, "shared"), {}
    for site, *others in plan.streams.values():
        if others or site.loop is None or len(site.loads) != 1:
            continue
        (copy,) = site.statements(site.loads)
        transfer = tma.plan(copy, layouts, site.facts, compilation)
        if isinstance(transfer, tma.Transfer) and _can_be_halved(transfer) and axis not in uses.axes(copy):
            found[copy] = transfer.bytes
    return found


def _can_be_halved(transfer: tma.Transfer) -> bool:
    """Whether two blocks can each load half the rows of a box. A swizzle repeats every eight."""
    box = transfer.box or ()
    return bool(transfer.swizzle) and len(box) > 1 and box[-2] % 16 == 0


def _folded(kernel: ir.Kernel, compilation: Compilation) -> ir.Kernel:
    """Work that grows or shrinks along the first axis is evened out by pairing tiles from its two ends."""
    grid = [ir.expr(size) for size in kernel.grid]
    half = ir.floordiv(grid[0], 2)

    def locate(item: ir.Expr, side: ir.Expr) -> dict[int, ir.Expr]:
        near, rest = ir.floormod(item, half), ir.floordiv(item, half)
        return {
            0: ir.select(ir.eq(side, 0), ir.sub(ir.sub(grid[0], 1), near), near),
            1: ir.floormod(rest, grid[1]),
            2: ir.floordiv(rest, grid[1]),
        }

    compilation.remark(
        "one block fills a multiprocessor, so each stays and takes tiles in pairs, a long one with a short one"
    )
    return _tile_loop(kernel, functools.reduce(ir.mul, [half, *grid[1:]]), 2, locate, 1, compilation)
