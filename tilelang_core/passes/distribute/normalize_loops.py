"""Loop normalization, for layout inference: constant extents, by padding or strip mining, and indices written out.

for i in T.Parallel(T.min(n, 64)):   ->   for i in T.Parallel(64):
    k = i + 1; B[k] = 0                       if i < T.min(n, 64): B[i + 1] = 0
"""

from __future__ import annotations

import dataclasses
import math

from ... import ir
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass

_MOST_PADDING = 4096
_MOST_TERMS = 16  # Of a name that is written out.
_LONGEST_RUN = 32  # The most elements that one access takes.
_CHUNK = 8  # Iterations for each thread in one round of a loop whose extent is known only at run time.


@kernel_pass
def normalize_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Gives parallel loops constant extents and writes out the indices inside them."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if loop := ir.ParallelLoop.of(stmt):
            body = inline_indices(loop.body, set(loop.indices))
            is_constant = all(ir.dtype_of(n) == "int32" and 0 < (ir.as_int(n) or 0) < 2**30 for n in loop.extents)
            is_normal = is_constant and body is loop.body
            return stmt if is_normal else _with_constant_extents(dataclasses.replace(loop, body=body), here)
        if type(stmt) is ir.For and stmt.kind == ir.ForKind.VECTORIZED:
            body = ir.rewrite_knowing(inline_indices(stmt.body, {stmt.loop_var}), here.inside(stmt), visit)
            return ir.map_blocks(stmt, lambda _: body)
        return None

    return ir.rewrite_knowing(_with_alignments_stated(_with_slices_written_out(kernel.body), facts), facts, visit)


def _multiples(body: ir.Stmt, facts: ir.Facts) -> dict[ir.Buffer, int]:
    """For the integer variables that have one, a power of two that divides every value which they are given."""
    storage, stored = ir.Storage(body), [stmt.buffer for stmt in ir.find(body, ir.Store)]
    exposed = {access.buffer for access in ir.accesses(body) if access.call is not None}
    integers = (name for name in stored if ir.scope_of(name) == "var" and ir.dtype_of(name) in ("int32", "int64"))
    multiples = {name: _LONGEST_RUN for name in integers if name not in exposed and not storage.is_viewed(name)}

    def scaled(load: ir.Load) -> ir.Expr:
        return ir.mul(ir.var("some", ir.dtype_of(load)), multiples[load.source]) if load.source in multiples else load

    def learn(stmt: ir.Stmt, here: ir.Facts) -> None:
        if type(stmt) is ir.Store and stmt.buffer in multiples:
            value = here.index(ir.replace(stmt.value, ir.Load, scaled))
            multiples[stmt.buffer] = math.gcd(multiples[stmt.buffer], value.multiple)

    known = None
    while multiples and known != multiples:
        known = dict(multiples)
        ir.rewrite_knowing(body, facts, learn)
        multiples = {name: size for name, size in multiples.items() if size > 1}
    return multiples


def _with_alignments_stated(body: ir.Stmt, facts: ir.Facts) -> ir.Stmt:
    """A loop that starts from a variable such as `at += 2048` gets a name for it, which is known to be a multiple."""
    multiples = _multiples(body, facts)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.For or stmt.kind not in (ir.ForKind.PARALLEL, ir.ForKind.VECTORIZED):
            return None
        found = ir.accesses(stmt)
        fixed = {access.buffer for access in found} - {access.buffer for access in found if access.writes}
        fixed -= set(ir.defined_in(stmt))
        names = {each: ir.var(each.name, ir.dtype_of(each)) for each in multiples if each in fixed}
        if not names or not any(access.scope == "global" for access in found):
            return stmt
        stated = [
            [ir.bind(name, ir.load(each, [0])), ir.ops.ASSUME.stmt(ir.eq(ir.floormod(name, multiples[each]), 0))]
            for each, name in names.items()
        ]
        return [stated, ir.replace(stmt, ir.Load, lambda load: names.get(load.source, load))]

    return ir.rewrite(body, visit) if multiples else body


def _with_slices_written_out(body: ir.Stmt) -> ir.Stmt:
    """Layouts can follow a serial loop's index into a fragment, but not a name such as `first = chunk * 64`."""
    counters, values = set(), dict[ir.Var, ir.Expr]()

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.ParallelLoop.of(stmt):
            has_fragments = any(access.scope == "fragment" for access in ir.accesses(stmt))
            return ir.substitute(stmt, values) if has_fragments else stmt
        if type(stmt) is ir.For and ir.as_int(stmt.extent):
            counters.add(stmt.loop_var)
        elif type(stmt) is ir.Bind and ir.dtype_of(stmt.var) == "int32" and ir.is_arithmetic(stmt.value):
            value = ir.substitute(stmt.value, values)
            if ir.variables(value) <= counters and len(ir.find(value, ir.Var)) <= _MOST_TERMS:
                values[stmt.var] = value
        return None

    return ir.rewrite(body, visit)


def _with_constant_extents(loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Body:
    """An extent that varies is padded to its bound, or cut into rounds if it has none."""
    if any(facts.exact(extent).high <= 0 for extent in loop.extents):
        return []
    indices, extents, before, rounds, checks, values = [], [], [], [], [], {}
    for position, (index, extent) in enumerate(zip(loop.indices, loop.extents, strict=True)):
        dtype, bound = ir.dtype_of(index), min(facts.exact(extent).high, _tile_bound(loop, index))
        size = facts.exact(extent).value
        inner = index if dtype == "int32" else ir.var(index.name)
        value = ir.cast(inner, dtype)
        if size is None or size >= 2**30:
            if not ir.is_arithmetic(extent):
                before.append(ir.bind(name := ir.var("extent", dtype), extent))
                extent = name
            if 0 < bound <= _MOST_PADDING:
                size = int(bound)
            else:
                size = _round_size(loop, position, facts.group[1])
                outer, inner = ir.var(f"{index.name}_round", dtype), ir.var(index.name)
                rounds.append((outer, ir.ceildiv(extent, size)))
                value = ir.add(ir.mul(outer, size), inner)
            checks.append(ir.lt(value, extent))
        indices.append(inner)
        extents.append(size)
        values[index] = value
    body = ir.if_then(ir.all_of(checks), ir.substitute(loop.body, values))
    stmt = dataclasses.replace(loop, indices=tuple(indices), extents=tuple(extents), body=body).stmt()
    for outer, count in reversed(rounds):
        stmt = ir.loop(outer, count, stmt)
    return [before, stmt]


def _round_size(loop: ir.ParallelLoop, position: int, threads: int) -> int:
    """A power of two of iterations along one axis that, with the constant axes, keeps all the threads busy."""
    each = _CHUNK if position == len(loop.indices) - 1 else 1
    constant = math.prod(ir.as_int(extent) or 1 for extent in loop.extents)
    return 1 << (max(1, threads * each // constant) - 1).bit_length()


def _tile_bound(loop: ir.ParallelLoop, index: ir.Var) -> float:
    """An index that addresses an on-chip tile in every store stays within that tile."""
    bounds = []
    for access in ir.accesses(loop.body):
        if access.writes:
            shape = ir.static_shape(access.buffer) if access.scope in ("fragment", "shared") else ()
            sizes = [size for start, size in zip(access.starts, shape, strict=False) if start.same_as(index)]
            bounds.append(min(sizes, default=math.inf))
    return max(bounds, default=math.inf)
