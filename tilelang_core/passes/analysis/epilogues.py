"""GEMM epilogues: reads a parallel loop that stores a tile of results as a computation in registers and then a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ... import ir
from ...layout.algebra import Layout
from ..building import allocations, regions


@dataclass
class Epilogue:
    """A loop whose one effect is `C[..., row + i, column + j] = value`, where the value reads `accumulator[i, j]`."""

    loop: ir.ParallelLoop
    binds: list[ir.Stmt]
    value: ir.Expr
    target: ir.Region
    accumulator: ir.Buffer
    is_whole: ir.Expr  #: If this holds, the loop's own tests leave out no element of the tensor.

    def into(self, fragment: ir.Buffer) -> ir.Stmt:
        """The loop, storing into a fragment of the accumulator's shape."""
        store = ir.store(fragment, list(self.loop.indices), self.value)
        return dataclasses.replace(self.loop, body=[self.binds, store]).stmt()


def likely_layouts(body: ir.Stmt) -> dict[ir.Buffer, Layout]:
    """The layouts that fragments have, and those that others will take from being computed from them elementwise."""
    layouts = allocations.layouts(body, "fragment")
    for loop in filter(None, map(ir.ParallelLoop.of, ir.shared_work(body))):
        own = [
            each
            for each in ir.accesses(loop.body)
            if each.scope == "fragment"
            and ir.same([*each.starts, *ir.shape_of(each.buffer)], [*loop.indices, *loop.extents])
        ]
        if layout := next((layouts[each.buffer] for each in own if each.buffer in layouts), None):
            layouts = {each.buffer: layout for each in own if each.writes} | layouts
    return layouts


def find(stmt: ir.Stmt, facts: ir.Facts, guarded: bool, is_uniform: Callable[[ir.Expr], bool]) -> Epilogue | None:
    """If loads are `guarded`, the store may stand under tests. Those of the tensor's own bounds a copy makes too.

    `is_uniform` says whether a value is the same in every thread.
    """
    loop = ir.ParallelLoop.of(stmt)
    if loop is None or len(loop.indices) != 2 or loop.options.given or not ir.is_pure(stmt):
        return None
    facts = facts.inside(stmt).inside(stmt.body)
    binds, tests, pending, names = [], [], ir.statements(loop.body), dict[ir.Var, ir.Expr]()
    while pending and type(first := pending[0]) is not ir.Store:
        if type(first) is ir.Bind:
            binds.append(pending.pop(0))
            names[first.var] = ir.substitute(first.value, names)
        elif guarded and len(pending) == 1 and type(first) is ir.IfThenElse and first.else_case is None:
            tests.append(ir.substitute(first.condition, names))
            pending = ir.statements(first.then_case)
        else:
            return None
    if len(pending) != 1 or ir.scope_of((store := pending[0]).buffer) != "global":
        return None
    indices = ir.substitute(list(store.indices), names)
    within = facts.given(regions.inside(store.buffer, indices, facts))
    reads = [access for access in ir.accesses([binds, store.value]) if access.scope != "global"]
    whole = [access.buffer for access in reads if ir.same(access.starts, list(loop.indices))]
    # Without its test the loop runs every iteration, and only the accumulator is sure to have a value for each.
    if tests and (len(whole) < len(reads) or len(set(whole)) > 1):
        return None
    is_whole = _throughout(within.decide(ir.all_of(tests)), loop, facts)
    accumulator = next((each for each in whole if ir.scope_of(each) == "fragment"), None)
    target = _tile(store.buffer, indices, loop, facts)
    if accumulator is None or target is None or not ir.same(ir.shape_of(accumulator), list(loop.extents)):
        return None
    if is_whole is None or not all(map(is_uniform, [is_whole, *ir.starts(target)])):
        return None
    return Epilogue(loop, binds, store.value, target, accumulator, is_whole)


def _throughout(test: ir.Expr, loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Expr | None:
    """A condition under which upper bounds on the loop's indices hold in every iteration."""
    if not ir.variables(test) & set(loop.indices):
        return test
    if type(test) is ir.And:
        a, b = _throughout(test.a, loop, facts), _throughout(test.b, loop, facts)
        return None if a is None or b is None else ir.all_of([a, b])
    if type(test) not in (ir.LT, ir.LE, ir.GT, ir.GE) or ir.dtype_of(test.a) != "int32":
        return None
    value, limit = (test.a, test.b) if type(test) in (ir.LT, ir.LE) else (test.b, test.a)
    along, start = facts.index(value).split(loop.indices)
    if ir.variables(limit) & set(loop.indices) or along.low < 0 or along.high >= 2**31:
        return None
    largest = ir.add(ir.cast(start.expr("int32"), "int64"), int(along.high) + (type(test) in (ir.LT, ir.GT)))
    return ir.le(largest, ir.cast(limit, "int64"))


def _tile(tensor: ir.Buffer, indices: list[ir.Expr], loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Region | None:
    """The box that the iterations fill, if each index of the loop runs along one axis, in their order."""
    starts, extents, waiting = [], [], list(zip(loop.indices, loop.extents, strict=True))
    for index in indices:
        if ir.dtype_of(index) not in ("int32", "int64"):
            return None
        along, start = facts.index(index).split(loop.indices)
        if along.terms and (not waiting or (along - facts.index(waiting[0][0])).value != 0):
            return None
        starts.append(start.expr(ir.dtype_of(index)))
        extents.append(waiting.pop(0)[1] if along.terms else 1)
    return None if waiting else ir.region(tensor, starts, extents)
