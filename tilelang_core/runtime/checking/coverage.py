"""Finds the elements that a call never writes, without computing any.

The program is cut down to its stores and to what decides where they go. That runs on the `cpu` target in the time
that it takes to fill the outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ... import ir
from ...errors import TileError
from ...ir import ops
from ..compiling.compiled import CompiledKernel
from ..launch import tensors
from ..trials import worker

_SECONDS = 20


class _Unknown(Exception):
    """Where the stores go depends on the work itself."""


def never_written(
    kernel: CompiledKernel, bound: Mapping[str, Any], names: Collection[str]
) -> dict[str, torch.Tensor] | None:
    """For these tensors of a call on the CPU, a mask of the elements that no block writes. None if that is unknown."""
    func = kernel._func
    try:
        body = _Slice(func, {param for param in func.params if param.name in names}).body()
        skeleton = kernel._compile(ir.with_body(func, body, outputs=None), target="cpu")
        marked = tensors.copied(bound, names)
        for name in names:
            tensors.poison(marked[name])
        marked = skeleton.bind(*(marked[param.name] for param in skeleton.params))
        if not worker.can_try(skeleton, marked):
            return None
        with worker.Trial(marked) as trial:
            after = trial.run(skeleton.program(marked), _SECONDS)
    except (_Unknown, TileError):
        return None
    return {name: tensors.is_poison(after[name]) for name in names} if after else None


def only_stores(func: ir.PrimFunc, tensors: set[ir.Var]) -> ir.PrimFunc | None:
    """A program that stores zeros wherever this one stores to the tensors. None if that depends on its work."""
    try:
        return ir.with_body(func, _Slice(func, tensors).body())
    except _Unknown:
        return None


class _Slice:
    def __init__(self, func: ir.PrimFunc, outputs: set[ir.Var]) -> None:
        self.func, self.outputs, self.storage = func, outputs, ir.Storage(func.body)
        self.needed: set[ir.Var] = set()

    def body(self) -> ir.Stmt:
        known = -1
        while known != (known := len(self.needed)):
            kept = self.block(self.func.body)
            self.needed |= ir.variables(kept)
        body = ir.seq(kept)
        if self.storage.read(body) & self.outputs or ir.calls(
            body, ops.GEMM, ops.TMEM_GEMM, ops.FROM_ADDRESS, ops.TENSOR_MAP
        ):
            raise _Unknown
        return body

    def block(self, body: ir.Body) -> list[ir.Stmt]:
        return [kept for stmt in ir.statements(body) for kept in self.statement(stmt)]

    def statement(self, stmt: ir.Stmt) -> list[ir.Stmt]:
        if ir.blocks_of(stmt):
            cut = ir.map_blocks(stmt, self.block)
            inside = [each for each in ir.walk(ir.blocks_of(cut)) if not ir.blocks_of(each)]
            if type(stmt) in (ir.For, ir.While):
                inside = [each for each in inside if type(each) not in (ir.Break, ir.Continue)]
            return [cut] if inside else []
        if type(stmt) in (ir.Break, ir.Continue) or ir.op_of(stmt) is ops.THREAD_RETURN:
            return [stmt]
        writes = [access for access in ir.accesses(stmt) if access.writes]
        targets = {self.storage.of(access.buffer) for access in writes}
        if ir.calls(stmt, ops.ADDRESS_OF) and targets & self.outputs:
            raise _Unknown
        needed = {self.storage.of(each) for each in self.needed} - self.outputs
        if targets & needed or self.needed.intersection(ir.defined_in(stmt)):
            return [stmt]
        with ir.at(stmt.span):
            return [_mark(access) for access in writes if self.storage.of(access.buffer) in self.outputs]


def _mark(access: ir.Access) -> ir.Stmt:
    zero = ir.const(0, ir.dtype_of(access.buffer))
    if access.extents is None or all(ir.as_int(extent) == 1 for extent in access.extents):
        return ir.store(access.buffer, access.starts, zero)
    return ops.FILL.stmt(ir.region(access.buffer, access.starts, access.extents), zero)
