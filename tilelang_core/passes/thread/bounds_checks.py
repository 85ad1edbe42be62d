"""Bounds checks for global memory: a load outside a tensor gives its safe value, and a store is skipped.

B[i] = A[j]   ->   if i < m: B[i] = A[j] if j < n else 0
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import ir
from ...ir import Effect, ops
from ..building import regions
from ..driver import Compilation


def guard_accesses(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Checks the bounds of each global access that cannot be proved to lie inside its tensor."""
    if compilation.configs.get("tl.disable_safe_memory_legalize"):
        return ir.with_body(func, func.body, guarded=True)
    guards = _Guards(ir.attrs(func).safe_values)
    return ir.with_body(func, ir.rewrite_knowing(func.body, compilation.facts(), guards.statement), guarded=True)


def _is_global(buffer: ir.Buffer) -> bool:
    return ir.scope_of(buffer) == "global"


class _Guards:
    def __init__(self, safe_values: Mapping[str, Any]) -> None:
        self.safe_values = safe_values

    def statement(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if not any(access.scope == "global" for access in ir.accesses(stmt)):
            return stmt
        own = stmt if type(stmt) is ir.Store else ir.own_exprs(stmt)
        if not any(access.scope == "global" for access in ir.accesses(own)):
            return None
        op = ir.op_of(stmt)
        checked = ir.map_exprs(stmt, lambda node: self.value(node, facts, op is not None))
        if type(stmt) is ir.Store and _is_global(stmt.buffer):
            return self.effect(checked, regions.inside(stmt.buffer, checked.indices, facts))
        if op in (ops.ATOMIC, ops.ATOMIC_STORE) and _is_global((place := ir.args(checked)[0]).source):
            return self.effect(checked, regions.inside(place.source, ir.starts(place), facts))
        if op in (ops.MOVE, ops.ATOMIC_VECTOR) or ir.does(stmt, Effect.STARTS_COPY):
            return self.vector(checked, facts)
        return ir.descend(checked, facts, lambda child, here: ir.rewrite_knowing(child, here, self.statement))

    def effect(self, stmt: ir.Stmt, condition: ir.Expr) -> ir.Body:
        """A write under its guard. A value that involves other threads is still computed by all."""
        value = stmt.value if type(stmt) is ir.Store else ir.args(stmt)[1]
        if ir.as_int(condition) == 1 or ir.is_pure(value):
            return ir.if_then(condition, stmt)
        name = ir.var("value", ir.dtype_of(value))
        if type(stmt) is ir.Store:
            write = ir.store(stmt.buffer, stmt.indices, name)
        else:
            write = ir.evaluate(ir.map_operands(stmt.value, lambda node: node if type(node) is ir.Region else name))
        return [ir.bind(name, value), ir.if_then(condition, write)]

    def value(self, node: Any, facts: ir.Facts, is_statement: bool = False) -> Any:
        """An expression with its loads and atomics guarded. One that `is_statement` is guarded as a write instead."""
        kind, op = type(node), ir.op_of(node)
        if op is ops.IF_THEN_ELSE:
            condition, a, b = node.args
            first, second = self.value(a, facts.given(condition)), self.value(b, facts.given(condition, False))
            test = self.value(condition, facts)
            is_checked = type(a) is ir.Load and ir.op_of(first) is op and type(b) in (ir.IntImm, ir.FloatImm)
            if is_checked and ir.same(first.args[2], second):  # The program's mask and the check are then one test.
                test, first = ir.all_of([test, first.args[0]]), first.args[1]
            return ir.if_then_else(test, first, second)
        if kind is ir.And:
            return ir.binary(kind, self.value(node.a, facts), self.value(node.b, facts.given(node.a)))
        node = ir.map_operands(node, lambda operand: self.value(operand, facts))
        if kind is ir.Load and _is_global(node.source):
            buffer, indices = node.source, node.indices
        elif op in (ops.ATOMIC, ops.ATOMIC_LOAD) and not is_statement and _is_global(node.args[0].source):
            buffer, indices = node.args[0].source, ir.starts(node.args[0])
        else:
            return node
        return ir.if_then_else(regions.inside(buffer, indices, facts), node, self.safe_values.get(buffer.name, 0))

    def vector(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """A wide access runs if all of it is inside; otherwise its elements go one at a time."""
        target, source = ir.args(stmt)[:2]
        outer = target if _is_global(target.source) else source
        if not _is_global(outer.source):
            return stmt
        starts, extents = ir.starts(outer), ir.extents(outer)
        width, size = extents[-1].value, facts.exact(ir.shape_of(outer.source)[-1])
        all_or_none = size.multiple % width == 0 and facts.index(starts[-1]).multiple % width == 0
        condition = regions.inside(outer.source, starts, facts, None if all_or_none else extents)
        if ir.as_int(condition) == 1:
            return stmt
        op = ir.op_of(stmt)
        if op and ir.does(stmt, Effect.STARTS_COPY):  # It copies zeros unless its last operand holds.
            return op.stmt(target, source, ir.all_of([ir.args(stmt)[2], condition]))
        if all_or_none and outer is target:
            return ir.if_then(condition, stmt)
        lane, dtype = ir.var("e"), ir.dtype_of(target)
        to, origin = (regions.element(region, [lane], [-1]) for region in (target, source))
        value = ir.const(self.safe_values.get(source.source.name, 0), dtype)
        if not all_or_none:
            value = ir.load(source.source, origin)
        single = ir.store(target.source, to, value)
        if op is ops.ATOMIC_VECTOR:
            single = ir.evaluate(ops.ATOMIC(ir.region(target.source, to), value, dtype=dtype, combiner="sum"))
        singles = ir.rewrite_knowing(ir.loop(lane, width, single, ir.ForKind.UNROLLED), facts, self.statement)
        return ir.if_then(condition, stmt, singles)
