"""Loop fission for loads: in a pipelined loop each tile gets a load of its own, which can then run ahead.

Before:  for p: page = Table[p]; copy(K[page], k[p]); copy(V[page], v[p])
After:   for p: page = Table[p]; copy(K[page], k[p]);   for p: page = Table[p]; copy(V[page], v[p])

A gather whose indices the same iteration put in a tile reads them from their tensor instead. So do the bounds,
branches and indices that read a table from before the loop, if a producer can then load.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from ... import ir
from ...ir import ops
from ..analysis import loads, producers, tile_loads
from ..analysis.divergence import Divergence
from ..analysis.ordering import synchronizations
from ..building import regions
from ..building.inlining import without_names
from ..driver import Compilation, kernel_pass

_Table = tuple[ir.Buffer, Sequence[ir.Var], ir.Expr]  # A tile, names for its indices, and the value at those.


@kernel_pass
def separate_loads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Splits the loops and branches that load several tiles, and drops the loads that a later one replaces."""
    storage = ir.Storage(kernel.body)

    def split(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if type(stmt) not in (ir.For, ir.IfThenElse):
            return None
        tiles = list(dict.fromkeys(each.buffer for each in ir.accesses(stmt) if each.writes and each.scope == "shared"))
        is_branch = tiles and type(stmt) is ir.IfThenElse and ir.is_pure(stmt.condition)
        if is_branch and (holds := ir.as_int(here.decide(stmt.condition))) is not None:
            return ir.rewrite_knowing(stmt.then_case if holds else stmt.else_case, here, split)
        if not tiles or not _only_loads(stmt) or storage.read(stmt) & storage.written(stmt):
            return stmt if ir.is_collective(stmt) else None
        parts = [_for_tile(stmt, tile) for tile in tiles]
        if any(map(storage.is_viewed, tiles)) or any(tile_loads.loaded_tile(part) is None for part in parts):
            return stmt if ir.is_collective(stmt) else None
        return [parts[0], *map(compilation.clone, parts[1:])]

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if not loads.stages_of(stmt) or _shows_threads(stmt, kernel):
            return None
        loop = ir.descend(stmt, here, lambda body, inner: _live(ir.rewrite_knowing(body, inner, split), storage))
        if compilation.variant.aliased or ir.calls(kernel.body, ops.FROM_ADDRESS) or synchronizations(loop):
            return loop
        rest = ir.rewrite(kernel.body, lambda each: [] if each.same_as(stmt) else None)
        return _with_indices_forwarded(loop, rest, storage)

    body = ir.rewrite_knowing(kernel.body, facts, _unmasked)
    if not loads.pipelined(body):
        return body
    kernel = dataclasses.replace(kernel, body=ir.rewrite_knowing(body, facts, visit))
    if _shows_threads(kernel.body, kernel):
        return kernel.body
    direct = dataclasses.replace(kernel, body=_with_tables_forwarded(kernel, compilation))
    if direct.body is kernel.body or isinstance(producers.plan(kernel, facts, compilation), producers.ProducerPlan):
        return kernel.body
    return (direct if isinstance(producers.plan(direct, facts, compilation), producers.ProducerPlan) else kernel).body


def _unmasked(stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
    """A parallel loop without the tests that always hold, if it then loads a part of a tile whole."""

    def passed(inner: ir.Stmt, here: ir.Facts) -> ir.Body:
        is_mask = type(inner) is ir.IfThenElse and inner.else_case is None and ir.is_arithmetic(inner.condition)
        if is_mask and ir.as_int(here.decide(inner.condition)) == 1:
            return ir.rewrite_knowing(inner.then_case, here, passed)
        return None

    if ir.ParallelLoop.of(stmt) is None:
        return None
    if not ir.find(stmt, ir.IfThenElse) or not _only_loads(stmt):
        return stmt
    whole = ir.rewrite_knowing(stmt, facts, passed)
    return stmt if tile_loads.loaded_tile(whole) is None else whole


def _shows_threads(body: ir.Stmt, kernel: ir.Kernel) -> bool:
    """Such a parallel loop must stay whole, and keep the fragments whose layout it follows."""
    return any(type(stmt) is ir.For and Divergence.of(kernel).shows_in(stmt) for stmt in ir.shared_work(body))


def _only_loads(stmt: ir.Stmt) -> bool:
    def is_harmless(each: ir.Stmt) -> bool:
        if type(each) in (ir.Bind, ir.For, ir.IfThenElse, ir.Store):
            return ir.is_pure(ir.own_exprs(each))
        return tile_loads.is_plain_copy(each)

    return all(map(is_harmless, ir.walk(stmt))) and all(a.scope == "shared" for a in ir.accesses(stmt) if a.writes)


def _for_tile(stmt: ir.Stmt, tile: ir.Buffer) -> ir.Stmt:
    """The part of a statement that writes this tile, with the names that it needs."""

    def block(body: ir.Stmt) -> ir.Body:
        kept: list[ir.Stmt] = []
        for each in reversed(ir.statements(body)):
            if type(each) is ir.Bind:
                kept[:0] = [each] if each.var in ir.variables(kept) else []
            elif any(access.writes and access.buffer.same_as(tile) for access in ir.accesses(each)):
                kept.insert(0, _as_choice(ir.map_blocks(each, block)))
        return kept

    return ir.seq(block(stmt))


def _as_choice(stmt: ir.Stmt) -> ir.Stmt:
    """If-conversion: a branch whose arms store to one element becomes one store of a choice."""
    arms = list(map(without_names, ir.blocks_of(stmt))) if type(stmt) is ir.IfThenElse else []
    if len(arms) != 2 or not all(type(arm) is ir.Store for arm in arms):
        return stmt
    first, second = arms
    if not ir.same(list(first.indices), list(second.indices)):
        return stmt
    with ir.at(first.span):
        return ir.store(first.buffer, first.indices, ir.if_then_else(stmt.condition, first.value, second.value))


def _with_indices_forwarded(loop: ir.For, rest: ir.Stmt, storage: ir.Storage) -> ir.Stmt:
    """Forward substitution of tiles of indices into the gathers of a loop. A tile that nothing else reads then goes."""
    written, stmts = storage.written([rest, loop]), ir.statements(loop.body)
    known: dict[ir.Buffer, tuple[ir.Stmt, Sequence[ir.Var], ir.Expr]] = {}
    forwarded: dict[ir.Buffer, list[ir.Stmt]] = defaultdict(list)

    def source(load: ir.Load) -> ir.Expr:
        return _entry(load, *known[load.source][1:]) if load.source in known else load

    result = []
    for stmt in stmts:
        used = storage.read(stmt) & known.keys()
        if used and tile_loads.loaded_tile(stmt) is not None and tile_loads.only_moves(stmt):
            stmt = ir.replace(stmt, ir.Load, source)
            for tile in used:
                forwarded[tile].append(known[tile][0])
        known = {tile: each for tile, each in known.items() if tile not in storage.written(stmt)}
        if (table := _table(stmt)) and not storage.is_viewed(table[0]):
            read = storage.read(table[2])
            if all(ir.scope_of(each) == "global" for each in read) and read.isdisjoint(written):
                known[table[0]] = stmt, *table[1:]
        result.append(stmt)
    dead = [stmt for tile in forwarded.keys() - storage.read([rest, *result]) for stmt in forwarded[tile]]
    return ir.map_blocks(loop, lambda _: [stmt for stmt in result if stmt not in dead]) if forwarded else loop


def _with_tables_forwarded(kernel: ir.Kernel, compilation: Compilation) -> ir.Stmt:
    """Forward substitution of the tables that a kernel fills once, into the statements that its loads depend on."""
    stmts, storage = ir.statements(kernel.body), ir.Storage(kernel.body)
    if compilation.variant.aliased or ir.calls(kernel.body, ops.FROM_ADDRESS):
        return kernel.body
    written, known = storage.written(kernel.body), {}
    for position, stmt in enumerate(stmts):
        if (table := _table(stmt)) and not storage.is_viewed(table[0]):
            is_fixed = all(ir.scope_of(each) == "global" and each not in written for each in storage.read(table[2]))
            is_once = table[0] not in storage.written([each for each in stmts if not each.same_as(stmt)])
            is_first = table[0] not in storage.read(stmts[:position])
            value = ir.substitute(table[2], {name: ir.const(0, ir.dtype_of(name)) for name in table[1]})
            if is_fixed and is_once and is_first and not Divergence.of(kernel).varies(value):
                known[table[0]] = stmt, *table[1:]
    copies = [each for each in ir.walk(kernel.body) if tile_loads.loaded_tile(each) not in (None, *known)]
    needed = loads.Slicer(ir.seq(stmts), storage, lambda _: True).needed(copies) if known else set()
    if isinstance(needed, str) or not needed:
        return kernel.body
    forwarded = set()

    def source(load: ir.Load) -> ir.Expr:
        if load.source not in known:
            return load
        forwarded.add(load.source)
        return _entry(load, *known[load.source][1:])

    def visit(stmt: ir.Stmt) -> ir.Body:
        if stmt not in needed or not storage.read(stmt) & known.keys():
            return stmt
        if stmt in copies:
            return ir.replace(stmt, ir.Load, source)
        inner = ir.map_blocks(stmt, lambda block: ir.rewrite(block, visit))
        return ir.map_exprs(inner, lambda value: ir.replace(value, ir.Load, source))

    body = ir.rewrite(kernel.body, visit)
    dead = [known[tile][0] for tile in forwarded - storage.read(body)]
    return ir.rewrite(body, lambda stmt: [] if stmt in dead else None) if forwarded else kernel.body


def _entry(load: ir.Load, names: Sequence[ir.Var], value: ir.Expr) -> ir.Expr:
    """What a load finds in a table."""
    places = [ir.cast(index, ir.dtype_of(name)) for name, index in zip(names, load.indices, strict=True)]
    return ir.substitute(value, dict(zip(names, places, strict=True)))


def _table(stmt: ir.Stmt) -> _Table | None:
    """The tile of integers that a statement sets whole."""
    if ir.op_of(stmt) is ops.COPY and tile_loads.is_plain_copy(stmt) and regions.is_whole(ir.args(stmt)[1]):
        source, target = ir.args(stmt)
        tile, names = target.source, regions.counters(ir.extents(target))
        value = ir.load(source.source, regions.element(source, [names[axis] for axis in regions.long_axes(target)]))
    elif (loop := ir.ParallelLoop.of(stmt)) and type(store := without_names(loop.body)) is ir.Store:
        if not regions.stores_whole(loop, store) or not ir.is_pure(store):
            return None
        tile, names, value = store.buffer, list(loop.indices), store.value
    else:
        return None
    is_table = ir.scope_of(tile) in ("shared", "fragment") and not ir.dtypes.is_float(ir.dtype_of(tile))
    return (tile, names, ir.cast(value, ir.dtype_of(tile))) if is_table else None


def _live(body: ir.Stmt, storage: ir.Storage) -> ir.Body:
    """A block without the loads whose elements are loaded again before anything can read them."""
    kept: list[ir.Stmt] = []
    unread: list[tuple[ir.Stmt, ir.Region]] = []
    for stmt in ir.statements(body):
        if (region := tile_loads.loaded_region(stmt)) is not None:
            dead = [load for load, part in unread if ir.same(part, region) and part.source not in storage.read(stmt)]
            kept = [each for each in kept if each not in dead]
        used = storage.touched(stmt) if region is None else storage.read(stmt)
        is_ordered = synchronizations(stmt) or ir.has_jump(stmt)
        unread = [(load, part) for load, part in unread if not is_ordered and storage.of(part.source) not in used]
        if region is not None and not storage.is_viewed(region.source):
            unread.append((stmt, region))
        kept.append(stmt)
    return body if len(kept) == len(ir.statements(body)) else kept
