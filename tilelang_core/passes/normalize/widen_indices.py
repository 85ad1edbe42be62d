"""Index widening: 64-bit index arithmetic, for the kernels that need it and no others.

A[bx * 128 + i]   ->   A[int64(bx) * 128 + int64(i)]
"""

from __future__ import annotations

import dataclasses
from typing import Any

from ... import ir
from ..building.allocations import needs_64_bits
from ..driver import Compilation

_ARITHMETIC = (ir.Add, ir.Sub, ir.Mul, ir.FloorDiv, ir.FloorMod, ir.Div, ir.Mod, ir.Min, ir.Max, ir.LShift, ir.RShift)


def widen_indices(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Computes indices in 64 bits if a tensor has 2**31 elements or more."""
    buffers = [name for name in ir.variables([*func.params, func.body]) if ir.is_buffer(name)]
    if not compilation.variant.wide and not any(needs_64_bits(buffer, False) for buffer in buffers):
        return func
    compilation.remark("a tensor or size reaches 2**31 elements, so indices are computed in 64 bits")
    widener = _Widener(set(compilation.sizes))
    compilation.sizes = [widener.twin(size) if ir.dtype_of(size) == "int32" else size for size in compilation.sizes]
    params = [widener.buffer(param) if ir.is_buffer(param) else param for param in func.params]
    return ir.function(params, widener.block(func.body), **ir.attrs(func).given)


class _Widener:
    """Each int32 name gets a 64-bit twin. Indices use the twin; data keeps the int32 value, and so wraps."""

    def __init__(self, sizes: set[ir.Var]) -> None:
        self.sizes = sizes
        self.loaded: set[ir.Var] = set()
        self.twins: dict[ir.Var, ir.Var] = {}
        #: The twins of names that stay too: those computed from loaded values, and int64 ones with int32 parts.
        self.offsets: dict[ir.Var, ir.Var] = {}
        self.buffers: dict[ir.Buffer, ir.Buffer] = {}

    def twin(self, name: ir.Var) -> ir.Var:
        self.twins[name] = ir.var(name.name, "int64")
        return self.twins[name]

    def wide(self, node: Any) -> ir.Expr:
        """An expression as an index."""
        kind, dtype = type(node), ir.dtype_of(node)
        if dtype not in ("int32", "int64"):
            return self.data(node)
        if kind in _ARITHMETIC and not _hashes(node):
            return ir.binary(kind, self.wide(node.a), self.wide(node.b))
        if kind is ir.Cast and ir.dtype_of(node.value) == "int32":
            return self.wide(node.value)
        if kind is ir.Select:
            return ir.select(self.data(node.condition), self.wide(node.true_value), self.wide(node.false_value))
        if ir.op_of(node) is ir.ops.IF_THEN_ELSE:
            return ir.if_then_else(self.data(node.args[0]), self.wide(node.args[1]), self.wide(node.args[2]))
        if kind is ir.Var and node in self.twins:
            return self.twins[node]
        return self.offsets[node] if node in self.offsets else ir.cast(self.data(node), "int64")

    def data(self, node: Any) -> Any:
        """An expression with its own dtype and value, but wide indices and comparisons inside."""
        kind = type(node)
        if kind is ir.Var and node in self.twins:
            return ir.cast(self.twins[node], "int32")
        if ir.is_buffer(node):
            return self.buffer(node)
        if kind is ir.Load:
            return ir.load(self.buffer(node.source), self.indices(node.source, node.indices))
        if kind is ir.Region:
            box = self.indices(node.source, ir.starts(node)), self.indices(node.source, ir.extents(node))
            return ir.region(self.buffer(node.source), *box)
        if kind in ir.COMPARISONS and not (ir.dtype_of(node.a) == "int32" and self.is_loaded(node)):
            return ir.binary(kind, self.wide(node.a), self.wide(node.b))
        return ir.map_operands(node, self.data)

    def indices(self, buffer: ir.Buffer, given: Any) -> list[ir.Expr]:
        return list(map(self.wide if ir.scope_of(buffer) == "global" else self.data, given))

    def buffer(self, old: ir.Buffer) -> ir.Buffer:
        if old not in self.buffers and ir.scope_of(old) == "global":
            shape, strides = self.indices(old, ir.shape_of(old)), self.indices(old, old.ty.strides)
            with ir.at(old.span):
                self.buffers[old] = ir.buffer(old.name, shape, ir.dtype_of(old), "global", strides)
        return self.buffers.get(old, old)

    def named(self, name: ir.Var, value: ir.Expr) -> ir.Body:
        exact, is_loaded = self.wide(value), self.is_loaded(value)
        if ir.dtype_of(name) == "int32" and not is_loaded:
            return ir.bind(self.twin(name), exact)
        if is_loaded:
            self.loaded.add(name)
        value = self.data(value)
        if not ir.is_pure(value) or ir.same(ir.cast(value, "int64"), exact):
            return ir.bind(name, value)
        self.offsets[name] = ir.var(f"{name.name}_index", "int64")
        return [ir.bind(name, value), ir.bind(self.offsets[name], exact)]

    def is_loaded(self, node: ir.Expr) -> bool:
        """Whether a value comes from memory and from no run-time size."""
        names = ir.variables(node)
        return names.isdisjoint(self.sizes) and bool(ir.find(node, ir.Load) or names & self.loaded)

    def block(self, body: ir.Stmt) -> ir.Stmt:
        return ir.rewrite(body, self.statement)

    def statement(self, stmt: ir.Stmt) -> ir.Body:
        if kernel := ir.Kernel.of(stmt):
            grid = tuple(ir.cast(self.wide(size), "int32") for size in kernel.grid)
            return dataclasses.replace(kernel, grid=grid, body=self.block(kernel.body)).stmt()
        if type(stmt) is ir.Store:
            return ir.store(self.buffer(stmt.buffer), self.indices(stmt.buffer, stmt.indices), self.data(stmt.value))
        if type(stmt) is ir.AllocBuffer:
            return ir.allocate(self.buffer(stmt.buffer), **ir.attrs(stmt).given)
        if type(stmt) is ir.Bind and ir.dtype_of(stmt.var) in ("int32", "int64"):
            return self.named(stmt.var, stmt.value)
        if type(stmt) is ir.For and ir.dtype_of(stmt.loop_var) == "int64":
            return ir.map_blocks(ir.map_exprs(stmt, self.wide), self.block)
        if type(stmt) is ir.For and ir.dtype_of(stmt.loop_var) == "int32" and ir.as_int(stmt.extent) is None:
            index = self.twin(stmt.loop_var)
            return ir.loop(index, self.wide(stmt.extent), self.block(stmt.body), stmt.kind, **ir.attrs(stmt).given)
        return ir.map_blocks(ir.map_exprs(stmt, self.data), self.block)


def _hashes(node: Any) -> bool:
    """Whether a multiplication has so large an odd factor, or a shift so large a count, that it is meant to wrap."""
    factors = [ir.as_int(node.a) or 0, ir.as_int(node.b) or 0] if type(node) is ir.Mul else []
    if any(abs(factor) >= 2**24 and factor % 2 for factor in factors):
        return True
    if type(node) is ir.LShift:
        return (ir.as_int(node.b) or 32) >= 24
    return type(node) in (ir.Add, ir.Sub) and (_hashes(node.a) or _hashes(node.b))
