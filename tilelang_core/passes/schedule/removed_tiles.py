"""Index-set splitting for masks: the last iterations, whose whole tile a mask replaces, get a loop without its product.

Before:  for k in range(n): load K; S = Q @ K; S = S if k * 64 + j < length else -inf; use(S)
After:   for k in range(kept): the same;   for k in range(kept, n): S = -inf; use(S)

What uses the masked tile stays, even a product with weights of zero: a NaN in its other operand would still show.
"""

from __future__ import annotations

from ... import ir
from ...ir import ops
from ..analysis import tile_loads
from ..analysis.divergence import Divergence
from ..analysis.ordering import synchronizations
from ..building import regions
from ..driver import Compilation


def split(
    kernel: ir.Kernel,
    loop: ir.For,
    mask: ir.Stmt,
    removed: ir.Expr,
    fill: ir.Stmt,
    facts: ir.Facts,
    compilation: Compilation,
) -> ir.Body:
    """The two loops, or None. Where `removed` holds, the statement `mask` of the loop does what `fill` does."""
    stmts, storage, k = ir.statements(loop.body), ir.Storage(kernel.body), loop.loop_var
    if synchronizations(loop) or ir.has_jump(loop.body) or compilation.variant.aliased:
        return None
    before = stmts[: stmts.index(mask)]
    for bind in (each for each in reversed(before) if type(each) is ir.Bind):
        removed = ir.substitute(removed, {bind.var: bind.value})
    written = storage.written(kernel.body)
    is_fixed = all(ir.scope_of(each) == "global" and each not in written for each in storage.read(removed))
    if not is_fixed or not ir.is_pure([removed, loop.extent]) or Divergence.of(kernel).varies([removed, loop.extent]):
        return None
    first = _first_removed(removed, k, facts.inside(loop))
    dead = _only_for(ir.args(fill)[0].source, before, kernel.body, storage)
    if first is None or not ir.calls(dead, ops.GEMM):
        return None
    dtype = ir.dtype_of(k)
    count, kept, later = (ir.var(name, dtype) for name in ("tiles", "kept", k.name))
    rest = [_anew(fill if stmt.same_as(mask) else stmt) for stmt in stmts if stmt not in dead]
    whole = loop.extent if ir.is_arithmetic(loop.extent) else count
    options = ir.attrs(loop).given
    with ir.at(loop.span):
        return [
            ir.bind(count, loop.extent) if whole is count else None,
            ir.bind(kept, ir.cast(ir.maximum(ir.minimum(first, ir.cast(whole, "int64")), 0), dtype)),
            ir.loop(k, kept, loop.body, **options),
            ir.loop(later, ir.sub(whole, kept), compilation.clone(rest, {k: ir.add(later, kept)}), **options),
        ]


def _anew(stmt: ir.Stmt) -> ir.Stmt:
    """Later passes tell statements apart by identity, so the two loops may share none."""
    return ir.map_exprs(ir.map_blocks(stmt, _anew), lambda value: value)


def _first_removed(removed: ir.Expr, k: ir.Var, facts: ir.Facts) -> ir.Expr | None:
    """An iteration from which on the condition holds, in 64 bits."""
    if type(removed) is ir.Or:
        a, b = (_first_removed(part, k, facts) for part in (removed.a, removed.b))
        return a if b is None else b if a is None else ir.minimum(a, b)
    is_negated = type(removed) is ir.Not
    comparison = removed.a if is_negated else removed
    margin = facts.margin(comparison)
    if margin is None or ir.dtype_of(comparison.a) != "int32":
        return None
    moving, rest = (-1 - margin if is_negated else margin).split([k])
    step = next(iter(moving.terms.values()), 0)
    if step <= 0 or moving.key != (facts.index(k) * step).key:
        return None
    return ir.floordiv((step - 1 - rest).expr("int64"), step)


def _only_for(tile: ir.Buffer, before: list[ir.Stmt], body: ir.Stmt, storage: ir.Storage) -> list[ir.Stmt]:
    """The statements that only compute a tile which is about to be replaced, and the loads that only they read."""
    dead: list[ir.Stmt] = []
    is_replaced = not storage.is_viewed(tile)
    for stmt in reversed(before):
        region = tile_loads.loaded_region(stmt)
        is_plain = ir.is_collective(stmt) and not ir.any_attr(stmt, "asynchronous")
        if region is not None and regions.is_whole(region) and not storage.is_viewed(region.source):
            if region.source not in storage.read(ir.rewrite(body, lambda each: [] if each in dead else None)):
                dead.append(stmt)
        elif is_replaced and is_plain and storage.written(stmt) == {tile} and _has_no_other_effect(stmt):
            dead.append(stmt)
        if stmt not in dead and tile in storage.read(stmt):
            is_replaced = False
    return dead


def _has_no_other_effect(stmt: ir.Stmt) -> bool:
    if loop := ir.ParallelLoop.of(stmt):
        return ir.is_pure(loop.body)
    return ir.op_of(stmt) in (ops.GEMM, ops.FILL) and ir.is_pure(ir.args(stmt))
