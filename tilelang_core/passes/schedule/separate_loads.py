"""Loop fission for loads: in a pipelined loop each tile gets a load of its own, which can then run ahead.

Before:  for p: page = Table[p]; copy(K[page], k[p]); copy(V[page], v[p])
After:   for p: page = Table[p]; copy(K[page], k[p]);   for p: page = Table[p]; copy(V[page], v[p])
"""

from __future__ import annotations

from ... import ir
from ..analysis import loads, tile_loads
from ..analysis.ordering import synchronizations
from ..driver import Compilation, kernel_pass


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
        if not loads.stages_of(stmt):
            return None
        return ir.descend(stmt, here, lambda body, inner: _live(ir.rewrite_knowing(body, inner, split), storage))

    return ir.rewrite_knowing(kernel.body, facts, visit) if loads.pipelined(kernel.body) else kernel.body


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
    arms = [ir.statements(arm) for arm in ir.blocks_of(stmt)] if type(stmt) is ir.IfThenElse else []
    if len(arms) != 2 or not all(arm and type(arm[-1]) is ir.Store for arm in arms):
        return stmt
    stores = []
    for *binds, store in arms:
        if any(type(bind) is not ir.Bind for bind in binds):
            return stmt
        for bind in reversed(binds):
            store = ir.substitute(store, {bind.var: bind.value})
        stores.append(store)
    first, second = stores
    if not ir.same(list(first.indices), list(second.indices)):
        return stmt
    with ir.at(first.span):
        return ir.store(first.buffer, first.indices, ir.if_then_else(stmt.condition, first.value, second.value))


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
