"""64-bit index arithmetic, for the kernels that need it and no others."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from .. import ir
from .driver import Compilation

_ARITHMETIC = (ir.Add, ir.Sub, ir.Mul, ir.FloorDiv, ir.FloorMod, ir.Div, ir.Mod, ir.Min, ir.Max)


def needs_64_bits(buffer: ir.Buffer, compilation: Compilation) -> bool:
    """Whether an offset into a global buffer may reach 2**31."""
    sizes, strides = ([ir.as_int(each) for each in axes] for axes in (ir.shape_of(buffer), buffer.ty.strides))
    known = [size for size in sizes if size is not None]
    if None in sizes or None in strides:
        return compilation.variant.wide
    span = 1 + sum((size - 1) * (stride or 0) for size, stride in zip(known, strides, strict=False))
    return max(span, math.prod(known)) >= 2**31 - 2**16


def widen_indices(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Computes indices in 64 bits if a tensor has 2**31 elements or more."""
    buffers = [name for name in ir.variables([*func.params, func.body]) if ir.is_buffer(name)]
    if not compilation.variant.wide and not any(needs_64_bits(buffer, compilation) for buffer in buffers):
        return func
    compilation.remark("a tensor or size reaches 2**31 elements, so indices are computed in 64 bits")
    # Each int32 name gets a 64-bit twin. Indices use the twin; data keeps the int32 value, which wraps as it should.
    twins = {size: ir.var(size.name, "int64") for size in compilation.sizes if ir.dtype_of(size) == "int32"}
    compilation.sizes = [twins.get(size, size) for size in compilation.sizes]
    narrowed = {size: ir.cast(twin, "int32") for size, twin in twins.items()}
    retyped: dict[ir.Var, ir.Var] = {}

    def wide(node: Any) -> ir.Expr:
        if ir.dtype_of(node) != "int32":
            return data(node)
        if type(node) in _ARITHMETIC and not _hashes(node):
            return ir.binary(type(node), wide(node.a), wide(node.b))
        return twins[node] if type(node) is ir.Var and node in twins else ir.cast(data(node), "int64")

    def indices(buffer: ir.Buffer, given: Any) -> list[ir.Expr]:
        return [(wide if ir.scope_of(buffer) == "global" else data)(index) for index in given]

    def declared(buffer: ir.Buffer) -> ir.Buffer:
        if buffer not in retyped and ir.scope_of(buffer) == "global":
            shape, strides = map(wide, ir.shape_of(buffer)), map(wide, buffer.ty.strides)
            with ir.at(buffer.span):
                retyped[buffer] = ir.buffer(buffer.name, list(shape), ir.dtype_of(buffer), "global", list(strides))
        return retyped.get(buffer, buffer)

    def data(node: Any) -> Any:
        kind = type(node)
        if kind is ir.Var:
            return declared(node) if ir.is_buffer(node) else narrowed.get(node, node)
        if kind is ir.Load:
            return ir.load(declared(node.source), indices(node.source, node.indices))
        if kind is ir.Region:
            box = indices(node.source, ir.starts(node)), indices(node.source, ir.extents(node))
            return ir.region(declared(node.source), *box)
        if kind in ir.COMPARISONS:
            return ir.binary(kind, wide(node.a), wide(node.b))
        return ir.map_operands(node, data)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if kernel := ir.Kernel.of(stmt):
            grid = tuple(ir.cast(wide(size), "int32") for size in kernel.grid)
            return dataclasses.replace(kernel, grid=grid, body=ir.rewrite(kernel.body, visit)).stmt()
        if type(stmt) is ir.Store:
            return ir.store(declared(stmt.buffer), indices(stmt.buffer, stmt.indices), data(stmt.value))
        if type(stmt) is ir.AllocBuffer:
            return ir.allocate(declared(stmt.buffer), **ir.attrs(stmt))
        if type(stmt) is ir.Bind and ir.dtype_of(stmt.var) == "int32":
            value, twin = wide(stmt.value), ir.var(stmt.var.name, "int64")
            twins[stmt.var], narrowed[stmt.var] = twin, ir.cast(twin, "int32")
            return ir.bind(twin, value)
        if type(stmt) is ir.For and ir.dtype_of(stmt.loop_var) == "int32" and ir.as_int(stmt.extent) is None:
            twin = twins[stmt.loop_var] = ir.var(stmt.loop_var.name, "int64")
            narrowed[stmt.loop_var] = ir.cast(twin, "int32")
            return ir.loop(twin, wide(stmt.extent), ir.rewrite(stmt.body, visit), stmt.kind, **ir.attrs(stmt))
        return ir.map_blocks(ir.map_exprs(stmt, data), lambda child: ir.rewrite(child, visit))

    params = [declared(param) if ir.is_buffer(param) else param for param in func.params]
    return ir.function(params, ir.rewrite(func.body, visit), **ir.attrs(func))


def _hashes(node: Any) -> bool:
    """Whether a product has so large an odd factor that it is meant to wrap."""
    factors = [ir.as_int(node.a) or 0, ir.as_int(node.b) or 0] if type(node) is ir.Mul else []
    if any(abs(factor) >= 2**24 and factor % 2 for factor in factors):
        return True
    return type(node) in (ir.Add, ir.Sub) and (_hashes(node.a) or _hashes(node.b))
