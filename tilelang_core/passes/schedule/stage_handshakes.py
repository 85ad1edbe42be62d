"""Multiple buffering of a producer and a consumer that the program wrote itself, inside a loop of several stages.

Before:  for k:  loader: wait(free); load(tile); arrive(ready)             user: wait(ready); use(tile); arrive(free)
After:   the same, on tile[k % stages], ready[k % stages] and free[k % stages]

The loader then runs ahead. That cannot show, since it does nothing but fill the tiles from tensors that do not change.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ... import ir
from ...ir import Effect, ops
from ..analysis import budgets, loads, tile_loads
from ..analysis.ordering import synchronizations
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass


class _Side(NamedTuple):
    """A group of threads that waits on one barrier, works, and arrives on another."""

    group: ir.ThreadGroup
    waits: ir.Buffer
    work: list[ir.Stmt]
    arrives: ir.Buffer
    goes_first: bool  #: Its first wait passes at once.


@kernel_pass
def stage_handshakes(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Gives stages to the tiles and barriers of a pipelined loop in which one group of threads loads for another."""
    body = ir.seq(kernel.body)
    for loop in (stmt for stmt in ir.statements(body) if loads.stages_of(stmt) > 1):
        sides = [_side(stmt, loop, facts.inside(loop)) for stmt in ir.statements(loop.body)]
        found = sorted(filter(None, sides), key=lambda side: side.goes_first)
        if len(sides) != 2 or [side.goes_first for side in found] != [False, True] or compilation.variant.aliased:
            continue
        tiles = _private_tiles(found[1], found[0], body)
        stages = dict.fromkeys(tiles, loads.stages_of(loop))
        if tiles and budgets.spare_bytes(kernel, compilation.target, stages) >= 0:
            return _staged(body, loop, tiles, found, compilation)
    return kernel.body


def _side(stmt: ir.Stmt, loop: ir.For, facts: ir.Facts) -> _Side | None:
    group = ir.ThreadGroup.of(stmt)
    if group is None or len(stmts := ir.statements(group.body)) < 3:
        return None
    wait, *work, arrive = stmts
    if (
        ir.op_of(wait) is not ops.MBARRIER_WAIT
        or ir.op_of(arrive) is not ops.MBARRIER_ARRIVE
        or len(ir.args(arrive)) > 1
    ):
        return None
    k, parity = facts.index(loop.loop_var), facts.index(ir.args(wait)[1]).key
    goes_first = parity in (((k + 1) % 2).key, (k % 2 ^ 1).key, (1 - k % 2).key)
    if not (goes_first or parity == (k % 2).key):
        return None
    return _Side(group, ir.args(wait)[0].source, work, ir.args(arrive)[0].source, goes_first)


def _private_tiles(loader: _Side, user: _Side, body: ir.Stmt) -> list[ir.Buffer]:
    """The tiles that pass between the two sides, if those and their barriers serve nothing else. Otherwise none."""
    storage, declared = ir.Storage(body), allocations.declared(body, "barrier")
    ready, free = loader.arrives, loader.waits
    a, b = (range(side.group.first, side.group.first + side.group.count) for side in (loader, user))
    if (user.waits, user.arrives) != (ready, free) or ready == free or (a.start < b.stop and b.start < a.stop):
        return []
    bulk = [stmt for stmt in loader.work if ir.op_of(stmt) is ops.BULK_COPY and len(ir.args(stmt)) == 3]
    mentions = Counter(region.source for region in ir.find(body, ir.Region))
    for barrier, side, uses in ((ready, loader, 2 + len(bulk)), (free, user, 2)):
        if tuple(declared[barrier].counts or ()) != (side.group.count,) or mentions[barrier] != uses:
            return []
    if not all(ir.args(stmt)[2].source == ready and _is_fixed(stmt) for stmt in bulk):
        return []
    others = (stmt for stmt in loader.work if stmt not in bulk and ir.op_of(stmt) is not ops.SYNC_THREADS)
    if any(tile_loads.loaded_tile(each) is None and not _is_name(each) for each in others):
        return []
    calls = synchronizations(ir.seq(user.work))
    if ir.has_jump(user.work) or any(ir.may(call, ~(Effect.BLOCK_BARRIER | Effect.AWAITS_GEMMS)) for call in calls):
        return []
    tiles = list(dict.fromkeys(access.buffer for access in ir.accesses(loader.work) if access.writes))
    inside, everywhere = (
        Counter(each.buffer for each in ir.accesses(part)) for part in (loader.work + user.work, body)
    )
    is_own = all(inside[tile] == everywhere[tile] and not storage.is_viewed(tile) for tile in tiles)
    is_addressed = {call.args[0].source for call in ir.calls(body, ops.ADDRESS_OF)}.union(storage.by_address(body))
    if not is_own or (is_addressed | storage.written(user.work)) & set(tiles):
        return []
    return [] if storage.read(loader.work) & storage.written(body) or ir.calls(body, ops.FROM_ADDRESS) else tiles


def _is_fixed(copy: ir.Stmt) -> bool:
    """Whether a bulk load fills the same part of this block's tile each time."""
    tile = ir.args(copy)[1]
    return regions.is_static(tile) and None not in map(ir.as_int, ir.starts(tile)) and not ir.attrs(copy).given


def _is_name(stmt: ir.Stmt) -> bool:
    return type(stmt) is ir.Bind and ir.is_pure(stmt.value)


def _staged(
    body: ir.Stmt, loop: ir.For, tiles: list[ir.Buffer], sides: list[_Side], compilation: Compilation
) -> ir.Stmt:
    stages, layouts = loads.stages_of(loop), allocations.layouts(body, "shared")
    stage, phase, declarations = ir.var("stage"), ir.var("phase"), {}
    for tile in tiles:
        ring = loads.versioned(tile, layouts[tile], stages)
        with ir.at(ring.span):
            declarations[tile] = ir.allocate(ring.buffer, **ir.attrs(ring).replace(managed=False).given)
    for side in sides:
        with ir.at(side.arrives.span):
            array = ir.buffer(side.arrives.name, [stages], "uint64", "barrier")
            declarations[side.arrives] = ir.allocate(array, counts=[side.group.count] * stages)
    barriers = {side.arrives: ir.region(declarations[side.arrives].buffer, [stage]) for side in sides}

    def rewritten(side: _Side) -> ir.Stmt:
        wait, *_, arrive = ir.statements(side.group.body)
        with ir.at(wait.span):
            wait = ops.MBARRIER_WAIT.stmt(ir.args(wait)[0], ir.sub(1, phase) if side.goes_first else phase)
        work = loads.at_stage(
            ir.seq(wait, side.work, arrive), {tile: (declarations[tile].buffer, stage) for tile in tiles}
        )
        work = ir.replace(work, ir.Region, lambda region: barriers.get(region.source, region))
        return ir.ThreadGroup(side.group.first, side.group.count, work, side.group.span).stmt()

    def visit(stmt: ir.Stmt) -> ir.Body:
        if not stmt.same_as(loop):
            return declarations.get(stmt.buffer) if type(stmt) is ir.AllocBuffer else None
        k = loop.loop_var
        counts = [ir.cast(ir.floormod(k, stages), "int32"), ir.cast(ir.floormod(ir.floordiv(k, stages), 2), "int32")]
        steps = [*map(ir.bind, (stage, phase), counts), *map(rewritten, reversed(sides))]
        return ir.loop(k, loop.extent, steps, rolled=True)

    user, loader = sides
    roles = [{"name": "producer", "first": loader.group.first, "count": loader.group.count}]
    roles.append({"name": "consumer", "first": user.group.first, "count": user.group.count})
    block, described = ir.seq(loader.work, user.work), []
    for tile in tiles:
        uses = [at for at, stmt in enumerate(ir.statements(block)) if tile in ir.variables(stmt)]
        filling = loads.Filling(tile, block, (), ir.Facts(), uses[:1], [at for at in uses if at >= len(loader.work)])
        described.append(loads.describe(filling, stages, loader.arrives, user.arrives))
    compilation.pipelines.append(loads.describe_loop(loop, "specialized", roles, described))
    names = ", ".join(f"`{each.name}`" for each in declarations)
    compilation.remark(f"{names} get {stages} stages, so the threads that load run ahead", loop.span)
    return ir.rewrite(body, visit)
