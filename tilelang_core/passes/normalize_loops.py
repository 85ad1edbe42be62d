"""Parallel loops in the form that layout inference reads: constant extents, and indices written out."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from .. import ir
from .driver import Compilation, kernel_pass

_MOST_PADDING = 4096
_CHUNK = 8  # Iterations for each thread in one round of a loop whose extent is known only at run time.


@kernel_pass
def normalize_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Gives parallel loops constant extents and writes out the indices inside them."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if loop := ir.ParallelLoop.of(stmt):
            loop = dataclasses.replace(loop, body=inline_indices(loop.body, set(loop.indices)))
            return _with_constant_extents(_serialize_sums(loop, compilation), here)
        if type(stmt) is ir.For and stmt.kind == ir.ForKind.VECTORIZED:
            body = ir.rewrite_knowing(inline_indices(stmt.body, {stmt.loop_var}), here.inside(stmt), visit)
            return ir.map_blocks(stmt, lambda _: body)
        return None

    return ir.rewrite_knowing(kernel.body, facts, visit)


def inline_indices(body: ir.Stmt, moving: set[ir.Var]) -> ir.Stmt:
    """Replace the names of integers and conditions that are plain arithmetic on the loop's indices."""
    values: dict[ir.Var, ir.Expr] = {}
    for stmt in ir.walk(body):
        if type(stmt) is ir.For:
            moving.add(stmt.loop_var)
        elif type(stmt) is ir.Bind and ir.dtype_of(stmt.var) in ("int32", "int64", "bool"):
            value = ir.substitute(stmt.value, values)
            used = ir.find(value, ir.Var)
            if ir.is_arithmetic(value) and len(used) <= 16 and moving.intersection(used):
                values[stmt.var] = value
    unbound = ir.rewrite(body, lambda stmt: [] if type(stmt) is ir.Bind and stmt.var in values else None)
    return ir.substitute(unbound, values)


def _summed_indices(loop: ir.ParallelLoop) -> set[ir.Var]:
    """The indices along which iterations store different values in one element of a fragment that the loop reads."""
    read = {access.buffer for access in ir.accesses(loop.body) if access.reads and access.scope == "fragment"}
    moving = {index for index, extent in zip(loop.indices, loop.extents, strict=True) if ir.as_int(extent) != 1}
    sources: dict[ir.Var, set[ir.Var]] = {}
    summed: set[ir.Var] = set()

    def inputs(root: Any) -> set[ir.Var]:
        names = ir.variables(root)
        return names.union(*(sources.get(name, ()) for name in names))

    def search(stmt: ir.Stmt, free: set[ir.Var]) -> None:
        if type(stmt) in (ir.Bind, ir.For):
            sources[stmt.var if type(stmt) is ir.Bind else stmt.loop_var] = inputs(ir.own_exprs(stmt))
        elif type(stmt) is ir.IfThenElse:  # `if j == 0` leaves one iteration.
            free = free - ir.variables([test for test in ir.find(stmt.condition, ir.EQ) if ir.is_arithmetic(test)])
        elif type(stmt) is ir.Store and ir.scope_of(stmt.buffer) in ir.PRIVATE:
            sources[stmt.buffer] = moving | inputs([stmt.value, stmt.buffer])
        elif type(stmt) is ir.Store and stmt.buffer in read:
            missing, value = free - inputs(list(stmt.indices)), inputs(stmt.value)
            summed.update(missing if stmt.buffer in value else missing & value)
            if stmt.buffer in value:
                summed.update(_repeating(stmt, loop) & free)
        for child in ir.blocks_of(stmt):
            search(child, free)

    if read:
        search(loop.body, moving)
    return summed


def _repeating(store: ir.Stmt, loop: ir.ParallelLoop) -> set[ir.Var]:
    """The indices along which a store comes back to one element, as `j` does in `total[i, j // 16]`."""
    sizes = {index: ir.as_int(extent) or 1 for index, extent in zip(loop.indices, loop.extents, strict=True)}
    alone = {entry for entry in store.indices if type(entry) is ir.Var}
    found = set()
    for index in (ir.variables(list(store.indices)) & sizes.keys()) - alone:
        count = min(sizes[index], _MOST_PADDING)
        values = {**dict.fromkeys(sizes, 0), index: np.arange(count)}
        with contextlib.suppress(KeyError):  # An index that is known only at run time.
            places = [ir.tabulate(entry, values) for entry in store.indices if index in ir.variables(entry)]
            if np.unique(np.broadcast_arrays(*places), axis=1).shape[1] < count:
                found.add(index)
    return found


def _serialize_sums(loop: ir.ParallelLoop, compilation: Compilation) -> ir.ParallelLoop:
    """Iterations that accumulate into one element of a fragment would race, so they run one after another."""
    serial = _summed_indices(loop)
    if not serial:
        return loop
    compilation.remark(
        "iterations of this loop accumulate into one element, so they run in order; a reduction is faster"
    )
    body, axes = loop.body, list(zip(loop.indices, loop.extents, strict=True))
    for index, extent in reversed(axes):
        if index in serial:
            body = ir.loop(index, extent, body)
    kept = [(index, extent) for index, extent in axes if index not in serial] or [(ir.var("i"), ir.const(1))]
    indices, extents = zip(*kept, strict=True)
    return dataclasses.replace(loop, indices=indices, extents=extents, body=body, options={})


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
