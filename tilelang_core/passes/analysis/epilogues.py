"""GEMM epilogues: reads a parallel loop that stores a tile of results as a computation in registers and then a copy."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ... import ir
from ..building import regions


@dataclass
class Epilogue:
    """A loop whose one effect is `C[..., row + i, column + j] = value`, where the value reads `accumulator[i, j]`."""

    loop: ir.ParallelLoop
    binds: list[ir.Stmt]
    value: ir.Expr
    target: ir.Region
    accumulator: ir.Buffer

    def into(self, fragment: ir.Buffer) -> ir.Stmt:
        """The loop, storing into a fragment of the accumulator's shape."""
        store = ir.store(fragment, list(self.loop.indices), self.value)
        return dataclasses.replace(self.loop, body=[self.binds, store]).stmt()


def find(stmt: ir.Stmt, facts: ir.Facts, guarded: bool) -> Epilogue | None:
    """If loads are `guarded`, the store may stand under a test of the tensor's own bounds, which a copy makes too."""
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
    if tests and (ir.as_int(within.decide(ir.all_of(tests))) != 1 or len(whole) < len(reads) or len(set(whole)) > 1):
        return None
    accumulator = next((each for each in whole if ir.scope_of(each) == "fragment"), None)
    target = _tile(store.buffer, indices, loop, facts)
    if accumulator is None or target is None or not ir.same(ir.shape_of(accumulator), list(loop.extents)):
        return None
    return Epilogue(loop, binds, store.value, target, accumulator)


def _tile(tensor: ir.Buffer, indices: list[ir.Expr], loop: ir.ParallelLoop, facts: ir.Facts) -> ir.Region | None:
    """The box that the iterations fill, if each index of the loop runs along one axis, in their order."""
    starts, extents, waiting = [], [], list(zip(loop.indices, loop.extents, strict=True))
    for index in indices:
        if ir.dtype_of(index) not in ("int32", "int64") or not ir.is_arithmetic(index):
            return None
        along, start = facts.index(index).split(loop.indices)
        if along.terms and (not waiting or (along - facts.index(waiting[0][0])).value != 0):
            return None
        starts.append(start.expr(ir.dtype_of(index)))
        extents.append(waiting.pop(0)[1] if along.terms else 1)
    return None if waiting else ir.region(tensor, starts, extents)
