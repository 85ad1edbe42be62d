"""Iterations of a parallel loop that update one element of a fragment would race, so they run one after another."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ir
from .driver import Compilation, kernel_pass
from .normalize_loops import inline_indices

_LONGEST = 4096  # The iterations that are tried of a loop that may be longer.
_MOST_TABULATED = 2**20


@kernel_pass
def serialize_updates(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Runs in order the iterations of a parallel loop that accumulate into one element of a fragment."""

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if (loop := ir.ParallelLoop.of(stmt)) is None:
            return None
        loop = dataclasses.replace(loop, body=inline_indices(loop.body, set(loop.indices)))
        serial = _summed_indices(loop, here)
        return _serialized(loop, serial, compilation).stmt() if serial else stmt

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _summed_indices(loop: ir.ParallelLoop, facts: ir.Facts) -> set[ir.Var]:
    """The indices along which iterations store different values in one element of a fragment that the loop reads."""
    read = {access.buffer for access in ir.accesses(loop.body) if access.reads and access.scope == "fragment"}
    moving = {index for index, extent in zip(loop.indices, loop.extents, strict=True) if ir.as_int(extent) != 1}
    sources: dict[ir.Var, set[ir.Var]] = {}
    summed: set[ir.Var] = set()
    updates: dict[ir.Buffer, list[tuple[ir.Stmt, set[ir.Var]]]] = {}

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
                updates.setdefault(stmt.buffer, []).append((stmt, free))
        for child in ir.blocks_of(stmt):
            search(child, free)

    if read:
        search(loop.body, moving)
    for found in updates.values():
        stores, frees = zip(*found, strict=True)
        summed.update(_repeating(stores, loop, set(sources), facts) & set().union(*frees))
    return summed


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
    for entries in known:
        place = np.concatenate([np.broadcast_to(ir.tabulate(entry, values), math.prod(shape)) for entry in entries])
        elements = elements * (int(np.ptp(place)) + 1) + place - place.min()  # If this wraps, it only merges elements.
    _, firsts, numbers = np.unique(elements, return_index=True, return_inverse=True)
    columns = {name: np.tile(column, len(stores)) for name, column in values.items()}
    return doubtful - {name for name, column in columns.items() if np.array_equal(column, column[firsts][numbers])}


def _serialized(loop: ir.ParallelLoop, serial: set[ir.Var], compilation: Compilation) -> ir.ParallelLoop:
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
