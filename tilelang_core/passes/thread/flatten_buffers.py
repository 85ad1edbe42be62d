"""Buffer flattening: every access gets one linear, simplified index.

A[bx * 8 + i, j]   ->   A[bx * 512 + i * 64 + j]
"""

from __future__ import annotations

import math
from typing import Any

from ... import ir
from ...ir import ops
from ..building import regions
from ..building.allocations import needs_64_bits
from ..driver import Compilation


def flatten_buffers(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Applies strides, so that each access has one simplified offset, and decides conditions that never vary."""
    flattener, facts = _Flattener(compilation.variant.wide), compilation.facts()
    params = [flattener.flat(param, facts) if ir.is_buffer(param) else param for param in func.params]
    return ir.function(params, ir.rewrite_knowing(func.body, facts, flattener.statement), **ir.attrs(func).given)


def with_check(offset: ir.Expr, buffer: ir.Buffer, indices: list[ir.Expr], facts: ir.Facts) -> ir.Expr:
    """The offset of an on-chip element, with its indices kept for the simulator if they may be out of range."""
    if ir.as_int(regions.inside(buffer, indices, facts)) == 1:
        return offset
    return ops.CHECKED(offset, *indices, dtype=ir.dtype_of(offset), name=buffer.name, shape=ir.static_shape(buffer))


class _Flattener:
    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self.buffers: dict[ir.Buffer, tuple[ir.Buffer, list[ir.Index], str]] = {}

    def flat(self, buffer: ir.Buffer, facts: ir.Facts) -> ir.Buffer:
        return self.described(buffer, facts)[0]

    def described(self, buffer: ir.Buffer, facts: ir.Facts) -> tuple[ir.Buffer, list[ir.Index], str]:
        """The flat buffer, the strides of the original, and the dtype of offsets."""
        if (known := self.buffers.get(buffer)) is None:
            scope = ir.scope_of(buffer)
            dtype = "int64" if scope == "global" and needs_64_bits(buffer, self.wide) else "int32"
            shape = [facts.exact(size) for size in ir.shape_of(buffer)]
            strides = [facts.exact(stride) for stride in buffer.ty.strides]
            if strides:
                span = sum(((size - 1) * stride for size, stride in zip(shape, strides, strict=True)), ir.Index.of(1))
            else:
                strides = [ir.Index.of(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
                span = ir.Index.of(math.prod(shape))
            with ir.at(buffer.span):
                flat = ir.buffer(buffer.name, [span.expr(dtype)], ir.dtype_of(buffer), scope)
            known = self.buffers[buffer] = flat, strides, dtype
        return known

    def place(self, buffer: ir.Buffer, indices: Any, facts: ir.Facts) -> tuple[ir.Buffer, list[ir.Expr]]:
        flat, strides, dtype = self.described(buffer, facts)
        indices = [self.value(index, facts) if ir.find(index, (ir.Load, ir.Call)) else index for index in indices]
        read = facts.exact if dtype == "int64" else facts.index
        parts = [read(ir.cast(index, dtype)) * stride for index, stride in zip(indices, strides, strict=True)]
        offset = sum(parts, ir.Index.of(0)).expr(dtype)
        if len(indices) > 1 and ir.scope_of(buffer) != "global":
            offset = with_check(offset, buffer, indices, facts)
        return flat, [offset]

    def value(self, node: Any, facts: ir.Facts) -> Any:
        kind = type(node)
        if kind is ir.Load:
            return ir.load(*self.place(node.source, node.indices, facts))
        if kind is ir.Region:
            length = math.prod(facts.exact(extent) for extent in ir.extents(node))
            return ir.region(*self.place(node.source, ir.starts(node), facts), [ir.Index.of(length).expr()])
        if kind is ir.Var:
            return self.flat(node, facts) if ir.is_buffer(node) else node
        if ir.op_of(node) is ops.IF_THEN_ELSE:
            condition, a, b = node.args
            arms = self.value(a, facts.given(condition)), self.value(b, facts.given(condition, False))
            return ir.if_then_else(self.value(facts.decide(condition), facts), *arms)
        return ir.map_operands(node, lambda operand: self.value(operand, facts))

    def statement(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if type(stmt) is ir.Store:
            return ir.store(*self.place(stmt.buffer, stmt.indices, facts), self.value(stmt.value, facts))
        if type(stmt) is ir.AllocBuffer:
            return ir.allocate(self.flat(stmt.buffer, facts), **ir.attrs(stmt).given)
        if type(stmt) is ir.IfThenElse:
            condition = facts.decide(stmt.condition)
            stmt = ir.if_then(condition, stmt.then_case, stmt.else_case)
            if ir.as_int(condition) is not None:
                return self.block(stmt, facts)
        return ir.map_exprs(ir.descend(stmt, facts, self.block), lambda node: self.value(node, facts))

    def block(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Stmt:
        return ir.rewrite_knowing(stmt, facts, self.statement)
