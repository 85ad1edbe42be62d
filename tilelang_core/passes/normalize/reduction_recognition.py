"""Reduction recognition. Iterations of a parallel loop that update one element of a fragment would race.

    for i, j in T.Parallel(m, n):   ->   for i, j in T.Parallel(m, n): reduce_update(updates[i], x[i, j])
        total[i] += x[i, j]              finalize_reducer(updates); total += updates

A sum, a maximum or their like becomes a reduction, in which each thread sums its own iterations. Any other update
has its iterations run one after another, and so has one of memory where they are sure to meet.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ... import ir
from ...ir import ops
from ...layout import distribute, transfer
from ..analysis.divergence import Divergence
from ..analysis.uniformity import tells_threads_apart
from ..building import regions
from ..building.combiners import as_update
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass

_LONGEST = 4096  # The iterations that are tried of a loop that may be longer.
_MOST_TABULATED = 2**20
_FEW, _MOST_REDUCED = 32, 1024  # The elements of which each thread may hold a partial result for all, and for some.


@kernel_pass
def settle_updates(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Makes every update count where iterations of a parallel loop accumulate into one element of a fragment."""
    storage = ir.Storage(kernel.body)

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if (loop := ir.ParallelLoop.of(stmt)) is None:
            return None
        loop = dataclasses.replace(loop, body=inline_indices(loop.body, set(loop.indices)))
        summed, before, after = _summed_indices(loop, here), list[ir.Body](), list[ir.Body]()
        if in_memory := _summed_in_memory(loop):
            if not Divergence.of(kernel).shows_in(stmt):
                return _serialized(loop, set().union(*in_memory.values(), *summed.values()), compilation).stmt()
            loop = _with_atomics(loop, in_memory.keys(), Divergence.of(kernel))
        elif not summed:
            return stmt
        for fragment in list(summed):
            if combiner := _reducible(loop, fragment, storage, here.group[1]):
                start, loop, end = _as_reduction(loop, fragment, combiner, compilation)
                before, after = [before, start], [after, end]
                del summed[fragment]
        serial = set().union(*summed.values())
        keeps_lanes = loop.options.layout or (serial >= set(loop.indices) and ir.calls(stmt, ops.SHUFFLE))
        if serial and any(each.scope == "fragment" and each.buffer not in summed for each in ir.accesses(stmt)):
            keeps_lanes = keeps_lanes or tells_threads_apart(kernel, stmt, here.group, compilation.target.warp_size)
        if serial and keeps_lanes and Divergence.of(kernel).shows_in(stmt):
            raise ir.error(
                "this loop depends on which thread runs an iteration, but its iterations must run in order, "
                f"since they update one element of `{min(each.name for each in summed)}`",
                "write the update as a sum, a maximum or a minimum, or move it to a loop of its own",
            )
        return [before, (_serialized(loop, serial, compilation) if serial else loop).stmt(), after]

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _summed_in_memory(loop: ir.ParallelLoop) -> dict[ir.Stmt, set[ir.Var]]:
    """The stores that update one element of a shared tile or a tensor again and again, and along which indices."""
    moving = {index for index, extent in zip(loop.indices, loop.extents, strict=True) if ir.as_int(extent) != 1}
    inner = set(ir.defined_in(loop.body))

    def search(stmt: ir.Stmt, free: set[ir.Var]) -> dict[ir.Stmt, set[ir.Var]]:
        if type(stmt) is ir.IfThenElse:  # `if j == 0` leaves one iteration.
            picked = {index for index, _ in _equalities(stmt.condition)}
            return search(stmt.then_case, free - picked) | search(ir.seq(stmt.else_case), free)
        if type(stmt) is not ir.Store or ir.scope_of(stmt.buffer) not in ("shared", "global"):
            return {store: along for child in ir.blocks_of(stmt) for store, along in search(child, free).items()}
        indices = list(stmt.indices)
        is_fixed = ir.is_arithmetic(indices) and inner.isdisjoint(ir.variables(indices))
        is_update = any(ir.same(load, ir.load(stmt.buffer, indices)) for load in ir.find(stmt.value, ir.Load))
        return {stmt: along} if is_fixed and is_update and (along := free - ir.variables(indices)) else {}

    return search(loop.body, moving)


def _with_atomics(loop: ir.ParallelLoop, stores: Collection[ir.Stmt], divergence: Divergence) -> ir.ParallelLoop:
    """A loop that tells its threads apart cannot run in order. Its sums are atomic, unless each thread has its own."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if stmt not in stores or divergence.varies(list(ir.variables(list(stmt.indices)) - set(loop.indices))):
            return None
        element, update = ir.region(stmt.buffer, list(stmt.indices)), as_update(stmt)
        return update and ir.evaluate(ops.ATOMIC(element, update[1], dtype=ir.dtype_of(element), combiner=update[0]))

    return dataclasses.replace(loop, body=ir.rewrite(loop.body, visit))


def _summed_indices(loop: ir.ParallelLoop, facts: ir.Facts) -> dict[ir.Buffer, set[ir.Var]]:
    """For the fragments that a loop reads, the indices along which iterations store different values in one element."""
    read = {access.buffer for access in ir.accesses(loop.body) if access.reads and access.scope == "fragment"}
    moving = {index for index, extent in zip(loop.indices, loop.extents, strict=True) if ir.as_int(extent) != 1}
    sources: dict[ir.Var, set[ir.Var]] = {}
    summed: dict[ir.Buffer, set[ir.Var]] = defaultdict(set)
    updates: dict[ir.Buffer, list[tuple[ir.Stmt, set[ir.Var]]]] = defaultdict(list)

    def inputs(root: Any) -> set[ir.Var]:
        names = ir.variables(root)
        return names.union(*(sources.get(name, ()) for name in names))

    def search(stmt: ir.Stmt, equal: list[tuple[ir.Expr, ir.Expr]], tested: set[ir.Var]) -> None:
        if type(stmt) in (ir.Bind, ir.For):
            sources[stmt.var if type(stmt) is ir.Bind else stmt.loop_var] = inputs(ir.own_exprs(stmt))
        elif type(stmt) is ir.IfThenElse:
            tested = tested | inputs(stmt.condition)
            search(stmt.then_case, equal + _equalities(stmt.condition), tested)
            return search(ir.seq(stmt.else_case), equal, tested)
        elif type(stmt) is ir.Store and ir.scope_of(stmt.buffer) in ir.PRIVATE:
            sources[stmt.buffer] = moving | inputs([stmt.value, stmt.buffer])
        elif type(stmt) is ir.Store and stmt.buffer in read:
            told = {entry for entry in stmt.indices if type(entry) is ir.Var}
            changing = (moving | sources.keys()) - told
            free = moving - {a for a, b in equal if not ir.variables(b) & changing}  # `if j == 0` leaves one iteration.
            missing, value = free - inputs(list(stmt.indices)), inputs(stmt.value)
            is_update = stmt.buffer in value | tested  # As in `if x > best[k]: best[k] = x`.
            summed[stmt.buffer] |= missing if is_update else missing & value
            if is_update:
                updates[stmt.buffer].append((stmt, free))
        for child in ir.blocks_of(stmt):
            search(child, equal, tested)

    if read:
        search(loop.body, [], set())
    for fragment, found in updates.items():
        stores, frees = zip(*found, strict=True)
        summed[fragment] |= _repeating(stores, loop, set(sources), facts) & (frees[0] if len(found) == 1 else moving)
    return {fragment: indices for fragment, indices in summed.items() if indices}


def _equalities(condition: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]]:
    """The pairs that are equal where a condition holds, each both ways round."""
    if type(condition) is ir.And:
        return _equalities(condition.a) + _equalities(condition.b)
    is_equality = type(condition) is ir.EQ and ir.is_arithmetic(condition)
    return [(condition.a, condition.b), (condition.b, condition.a)] if is_equality else []


def _repeating(stores: Sequence[ir.Stmt], loop: ir.ParallelLoop, inner: set[ir.Var], facts: ir.Facts) -> set[ir.Var]:
    """The indices along which these stores may come back to one element, as `j` does in `total[i, j // 16]`.

    An index is safe only if the element tells its value. An axis that is indexed from data, or through the other
    `inner` names of the loop, tells nothing.
    """
    axes = list(zip(*(store.indices for store in stores), strict=True))
    doubtful = {index for index in loop.indices if not any(all(map(index.same_as, entries)) for entries in axes)}
    if not doubtful:
        return set()
    sizes, known = {}, []
    for nested in ir.find(loop.stmt(), ir.For)[::-1]:
        facts = facts.inside(nested)
        sizes[nested.loop_var] = max(1, int(min(facts.exact(nested.extent).high, _LONGEST)))
    for entries in axes:
        if all(ir.is_arithmetic(entry) and ir.variables(entry) & inner <= sizes.keys() for entry in entries):
            parts, offsets = zip(*(facts.exact(entry).split(sizes) for entry in entries), strict=True)
            shifts = [(offset - offsets[0]).value for offset in offsets]  # What all iterations add does not matter.
            if None not in shifts and all(part.variables <= sizes.keys() for part in parts):
                known.append([(part + shift).expr("int64") for part, shift in zip(parts, shifts, strict=True)])
    known = [entries for entries in known if not ir.find(entries, ir.Call)]
    names = [name for name in sizes if any(name in ir.variables(entries) for entries in known)]
    shape = [sizes[name] for name in names]
    if not names or math.prod(shape) > _MOST_TABULATED:
        return doubtful
    values = dict(zip(names, (axis.ravel() for axis in np.indices(shape)), strict=True))
    elements = np.zeros(len(stores) * math.prod(shape), np.int64)
    for axis in known:
        place = np.concatenate([np.broadcast_to(ir.tabulate(entry, values), math.prod(shape)) for entry in axis])
        elements = elements * (int(np.ptp(place)) + 1) + place - place.min()  # If this wraps, it only merges elements.
    _, firsts, numbers = np.unique(elements, return_index=True, return_inverse=True)
    columns = {name: np.tile(column, len(stores)) for name, column in values.items()}
    return doubtful - {name for name, column in columns.items() if np.array_equal(column, column[firsts][numbers])}


def _stores(loop: ir.ParallelLoop, fragment: ir.Buffer) -> list[ir.Stmt]:
    return [store for store in ir.find(loop.body, ir.Store) if store.buffer.same_as(fragment)]


def _reducible(loop: ir.ParallelLoop, fragment: ir.Buffer, storage: ir.Storage, threads: int) -> str | None:
    """The combiner, if the loop does nothing else with the fragment and a thread's partial results are few."""
    stores, size = _stores(loop, fragment), math.prod(ir.static_shape(fragment))
    combiners = {update and update[0] for update in map(as_update, stores)}
    uses = [access for access in ir.accesses(loop.body) if storage.of(access.buffer).same_as(storage.of(fragment))]
    if len(combiners) > 1 or len(uses) > 2 * len(stores) or ir.dtypes.bits(ir.dtype_of(fragment)) < 16:
        return None
    is_compact = size <= _FEW or (size <= _MOST_REDUCED and all(_is_regular(store, loop, threads) for store in stores))
    return combiners.pop() if is_compact else None


def _is_regular(store: ir.Stmt, loop: ir.ParallelLoop, threads: int) -> bool:
    """Whether each thread's iterations touch a part of the fragment that a layout can give to that thread."""
    shape, indices = tuple(ir.as_int(extent) or 0 for extent in loop.extents), list(store.indices)
    if not all(shape) or not ir.variables(indices) <= set(loop.indices) or ir.find(indices, ir.Call):
        return False

    def element(values: Sequence[Any]) -> list[Any]:
        return [ir.tabulate(entry, dict(zip(loop.indices, values, strict=True))).astype("int64") for entry in indices]

    layouts = (distribute.spread(shape, threads, width) for width in (1, 2, 4))
    return all(transfer.push(layout, transfer.IndexMap(element), ir.static_shape(store.buffer)) for layout in layouts)


def _as_reduction(
    loop: ir.ParallelLoop, fragment: ir.Buffer, combiner: str, compilation: Compilation
) -> tuple[ir.Body, ir.ParallelLoop, ir.Body]:
    """The loop with its updates going to a reducer, and what comes before and after it."""
    dtype, shape = ir.dtype_of(fragment), ir.shape_of(fragment)
    total, at = compilation.scratch(f"{fragment.name}_updates", shape, dtype, "fragment"), regions.counters(shape)

    def redirect(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.Store or not stmt.buffer.same_as(fragment) or not (update := as_update(stmt)):
            return None
        return ops.REDUCE_UPDATE.stmt(ir.region(total, list(stmt.indices)), update[1], combiner=combiner)

    start = [ir.allocate(total), ops.FILL.stmt(ir.whole(total), ir.const(ir.dtypes.identity(combiner, dtype), dtype))]
    merge = ir.store(fragment, at, ir.binary(ir.COMBINERS[combiner], ir.load(fragment, at), ir.load(total, at)))
    end = [ops.FINALIZE_REDUCER.stmt(ir.whole(total), combiner=combiner), regions.tile_loop(at, shape, merge, False)]
    return start, dataclasses.replace(loop, body=ir.rewrite(loop.body, redirect)), end


def _serialized(loop: ir.ParallelLoop, serial: set[ir.Var], compilation: Compilation) -> ir.ParallelLoop:
    compilation.warn("iterations of this loop accumulate into one element, so they run in order; a reduction is faster")
    body, axes = loop.body, list(zip(loop.indices, loop.extents, strict=True))
    for index, extent in reversed(axes):
        if index in serial:
            body = ir.loop(index, extent, body)
    kept = [(index, extent) for index, extent in axes if index not in serial] or [(ir.var("i"), ir.const(1))]
    indices, extents = zip(*kept, strict=True)
    return dataclasses.replace(loop, indices=indices, extents=extents, body=body, options=ir.LoopOptions())
