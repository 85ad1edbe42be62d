"""Fragments that code outside `T.Parallel` uses with values or indices that differ between threads."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..analysis.uniformity import Uniformity
from ..building import allocations
from ..building.combiners import as_update
from ..driver import Compilation

_FEW = 16
_ALONE = (ops.COPY, ops.FILL, ops.REDUCE, ops.SCAN)  # What one thread can do whole.


def localized(kernel: ir.Kernel, compilation: Compilation) -> ir.Kernel:
    """With the fragments in which each thread keeps values of its own as local arrays."""
    while private := _per_thread_fragments(kernel):
        for buffer, at in private.items():
            compilation.remark(f"threads store different values in `{buffer.name}`, so each has its own copy of it", at)
            compilation.layouts.pop(buffer.name, None)
        kernel = dataclasses.replace(kernel, body=ir.substitute(*allocations.rescoped(kernel.body, private, "local")))
    return kernel


def _per_thread_fragments(kernel: ir.Kernel) -> dict[ir.Buffer, ir.Span]:
    """The fragments in which threads store values of their own at the same index. Each must have its own copy."""
    if not allocations.declared(kernel.body, "fragment"):
        return {}
    storage, divergence = ir.Storage(kernel.body), Divergence.of(kernel)
    found: dict[ir.Buffer, ir.Span] = {}
    shared: set[ir.Buffer] = set()

    def search(stmt: ir.Stmt, many: bool, uneven: bool) -> None:
        if ir.is_collective(stmt):
            if ir.op_of(stmt) not in _ALONE or (ir.op_of(stmt) in _ALONE[:2] and ir.attrs(stmt).combiner):
                shared.update(storage.written(stmt) if type(stmt) is ir.For else storage.touched(stmt))
            elif many and ir.op_of(stmt) in (ops.COPY, ops.FILL) and _is_own_copy(stmt, divergence):
                found.setdefault(storage.written(stmt).pop(), stmt.span)
            return
        if type(stmt) is ir.Store or ir.op_of(stmt) in _ALONE:
            for access in (each for each in ir.accesses(stmt) if each.writes and each.scope == "fragment"):
                if divergence.varies(access.starts):
                    shared.add(storage.of(access.buffer))
                elif many and (uneven or divergence.varies(stmt)):
                    found.setdefault(storage.of(access.buffer), stmt.span)
        elif group := ir.ThreadGroup.of(stmt):
            many = many and group.count > 1
        elif type(stmt) is ir.IfThenElse and type(stmt.condition) is ir.EQ and divergence.varies(stmt.condition):
            many = False  # It may pick the one thread that stores for all.
        elif type(stmt) in (ir.IfThenElse, ir.For, ir.While):
            uneven = uneven or divergence.splits(stmt)
        for child in ir.blocks_of(stmt):
            search(child, many, uneven)

    search(kernel.body, kernel.threads > 1, False)
    return {buffer: where for buffer, where in found.items() if buffer not in shared}


def _is_own_copy(copy: ir.Stmt, divergence: Divergence) -> bool:
    """Whether each thread copies or fills a few elements of its own into the same place of a fragment."""
    source, target = ir.args(copy) if ir.op_of(copy) is ops.COPY else ir.args(copy)[::-1]
    is_small = ir.scope_of(target.source) == "fragment" and math.prod(ir.static_shape(target.source)) <= _FEW
    return is_small and divergence.varies(source) and not divergence.varies(target)


def with_atomic_updates(kernel: ir.Kernel, compilation: Compilation) -> ir.Kernel:
    """Where several threads may update one element of a fragment, as in `counts[bins[tx]] += 1`, each counts."""
    updates = _updates(kernel)
    if not updates:
        return kernel
    uniformity = Uniformity(kernel, compilation.target.warp_size)

    def visit(stmt: ir.Stmt, active: Any, uneven: bool) -> ir.Body:
        if stmt in updates:
            return update(stmt, active, uneven)
        if ir.is_collective(stmt) or updates.isdisjoint(ir.walk(stmt)):
            return stmt
        arms = [active, active]
        if group := ir.ThreadGroup.of(stmt):
            arms = [active[(group.first <= active) & (active < group.first + group.count)]]
        elif type(stmt) is ir.IfThenElse and (test := uniformity.of(stmt.condition, stmt)).differs(active):
            if test.table is not None:
                arms = [active[test.table[active]], active[~test.table[active]]]
            elif type(stmt.condition) is ir.EQ and test.own:  # It may pick the one thread that stores for all.
                return ir.map_blocks(stmt, lambda child: visit(child, active, False))
            uneven = uneven or test.own or not ir.shared_work(stmt)
        reaching = itertools.chain(arms, itertools.repeat(active))
        return ir.map_blocks(stmt, lambda child: visit(child, next(reaching), uneven))

    def update(store: ir.Stmt, active: Any, uneven: bool) -> ir.Stmt:
        place = uniformity.of(ir.region(store.buffer, list(store.indices)), store)
        if place.differs(active):
            is_distinct = place.sure and len(np.unique(place.classes[active])) == len(active)
            return store if is_distinct else _as_atomic(store)
        value = uniformity.of(store.value, store)
        if len(active) > 1 and (uneven or (value.own and value.differs(active))):
            raise ir.error(
                f"the threads share `{store.buffer.name}`, as tile work writes it too, but here each updates the same "
                "element in its own way",
                "give each thread a T.alloc_local or T.alloc_var, or accumulate inside T.Parallel",
                store.span,
            )
        return store

    return dataclasses.replace(kernel, body=visit(ir.seq(kernel.body), np.arange(kernel.threads), False))


def _updates(kernel: ir.Kernel) -> set[ir.Stmt]:
    """The stores outside T.Parallel that use the fragment they write: in their value, or in a test if they scatter."""
    storage, sources, found = ir.Storage(kernel.body), dict[ir.Var, set[ir.Buffer]](), set()

    def read_by(root: Any) -> set[ir.Buffer]:
        return storage.read(root).union(*(sources.get(name, ()) for name in ir.variables(root)))

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) in (ir.Bind, ir.Store):
            read = read_by(stmt.value)
            name = stmt.var if type(stmt) is ir.Bind else storage.of(stmt.buffer)
            if type(stmt) is ir.Bind or ir.scope_of(name) in ir.PRIVATE:
                sources[name] = read | sources.get(name, set())
            elif ir.scope_of(name) == "fragment" and name in read:
                found.add(stmt)
        elif type(stmt) is ir.IfThenElse and (tested := read_by(stmt.condition)):
            for store in (each for each in ir.find(stmt, ir.Store) if storage.of(each.buffer) in tested):
                if ir.scope_of(store.buffer) == "fragment" and read_by(list(store.indices)):
                    found.add(store)
        return stmt if ir.is_collective(stmt) else None

    if allocations.declared(kernel.body, "fragment"):
        ir.rewrite(kernel.body, visit)
    return found


def _as_atomic(store: ir.Stmt) -> ir.Stmt:
    element, name = ir.region(store.buffer, list(store.indices)), store.buffer.name
    if update := as_update(store):
        return ir.evaluate(ops.ATOMIC(element, update[1], dtype=ir.dtype_of(store.buffer), combiner=update[0]))
    raise ir.error(
        f"several threads may come to one element of the fragment `{name}` here, and would lose each other's updates",
        f"write the update as `{name}[index] += value` in the fragment's dtype, or put it inside a T.Parallel loop",
        store.span,
    )
