"""Allocations, views and buffers at an address: how a buffer gets its storage."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import ir
from ...errors import OutOfBounds, TileError
from ...ir import dtypes, ops
from ..memory.storage import CellStorage
from .arrays import Array, PrivateArray
from .compiler import Compiler, handles
from .lanes import Action, Lanes

Allocator = Callable[[Compiler, ir.AllocBuffer], Action | None]
_ALLOCATORS: dict[str, Allocator] = {}


def allocates(scope: str) -> Callable[[Allocator], Allocator]:
    """For a model whose hardware has a memory of its own."""
    return lambda allocator: _ALLOCATORS.setdefault(scope, allocator)


class Absent:
    """A buffer with no memory, which is an error only if it is accessed."""

    ndim = 0
    storage = None

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def view(self, *_: Any) -> Absent:
        return self


def sizes(compiler: Compiler, nodes: Any) -> Callable[[Lanes], list[int]]:
    parts = [compiler.integer(node) for node in nodes]
    return lambda lanes: [part(lanes) for part in parts]


def allocate(compiler: Compiler, stmt: ir.AllocBuffer) -> Action | None:
    buffer = stmt.buffer
    slot, scope = compiler.slot(buffer), ir.scope_of(buffer)
    if scope == "global":
        return _scratch(compiler, buffer)
    if scope in _ALLOCATORS:
        return _ALLOCATORS[scope](compiler, stmt)
    make = _on_chip(compiler, buffer)

    def declare(lanes: Lanes) -> None:
        array = lanes.block.buffers.get(slot)
        if array is None:
            array = lanes.block.buffers[slot] = make(lanes)
        else:
            array.forget(lanes)
        lanes.values[slot] = array

    return declare


def _on_chip(compiler: Compiler, buffer: ir.Buffer) -> Callable[[Lanes], Array]:
    name, dtype, scope, shape = buffer.name, ir.dtype_of(buffer), ir.scope_of(buffer), ir.static_shape(buffer)
    cell_bits, survey, tag = compiler.program.cell_bits(buffer), compiler.kernel, -1 - compiler.slot(buffer)
    if scope == "fragment":
        size = ir.bytes_of(buffer)
        return lambda lanes: Array(name, dtype, shape, CellStorage.undefined(scope, size, cell_bits))
    if scope == "shared":
        assert survey is not None
        offset = survey.offsets[buffer]
        return lambda lanes: Array(name, dtype, shape, lanes.block.arena, offset, tag=tag)
    watcher = survey.watchers.get(buffer) if survey is not None and compiler.run.check_races else None

    def private(lanes: Lanes) -> Array:
        array = PrivateArray.allocate(name, dtype, shape, lanes.block.threads, cell_bits)
        if watcher:
            array.storage.watcher = watcher(array.storage.cells)
        return array

    return private


def _scratch(compiler: Compiler, buffer: ir.Buffer) -> Action:
    name, dtype, slot = buffer.name, ir.dtype_of(buffer), compiler.slot(buffer)
    shape, cell_bits = sizes(compiler, ir.shape_of(buffer)), compiler.program.cell_bits(buffer)

    def declare(lanes: Lanes) -> None:
        size = -(-math.prod(shape(lanes)) * dtypes.bits(dtype) // 8)
        lanes.values[slot] = Array(name, dtype, shape(lanes), compiler.run.tensors.scratch(size, cell_bits))

    return declare


@handles(ops.VIEW)
def _view(compiler: Compiler, call: ir.Call) -> Action:
    view, base = call.args
    name, dtype, shape = view.name, ir.dtype_of(view), sizes(compiler, ir.shape_of(view))
    slot, base_slot, on_chip = compiler.slot(view), compiler.slot(base), ir.scope_of(view) != "global"
    strides = sizes(compiler, view.ty.strides)

    def declare(lanes: Lanes) -> None:
        array = lanes.block.buffers.get(slot) if on_chip else None
        if array is None:
            array = lanes.block.buffers[slot] = lanes.values[base_slot].view(name, dtype, shape(lanes), strides(lanes))
        lanes.values[slot] = array

    return declare


def from_address(compiler: Compiler, call: ir.Call) -> tuple[Any, Callable[[Lanes, int], None]]:
    """The address of a buffer, and how to declare it in lanes that agree on that."""
    buffer, site = call.args[0], compiler.site("declaration", call.args[0].name)
    name, dtype, slot = buffer.name, ir.dtype_of(buffer), compiler.slot(buffer)
    shape, strides = sizes(compiler, ir.shape_of(buffer)), sizes(compiler, buffer.ty.strides)
    written = compiler.kernel is not None and buffer in compiler.kernel.writes

    def declare(lanes: Lanes, address: int) -> None:
        run = lanes.block.run
        storage = run.tensors.containing(address) if address else None
        if storage is None:
            lanes.values[slot] = Absent(f"at the address {address:#x}, where there is no CPU tensor")
            return
        if address % dtypes.to_numpy(dtype).itemsize:
            raise site.error(OutOfBounds, f"{name} is at the address {address:#x}, which is not aligned for {dtype}")
        if written and run.check_races and storage.history is None:
            storage.history = lanes.block.cluster.launch.new_history(storage)
        lanes.values[slot] = Array(name, dtype, shape(lanes), storage, address - storage.address, strides(lanes))

    return compiler.defined(call.args[1], f"is used as the address of {name}"), declare


@handles(ops.ASSUME)
def _assume(compiler: Compiler, call: ir.Call) -> Action | None:
    """The launch checks the assumptions outside kernels. Those inside are promises that nothing checks."""
    if compiler.kernel is not None:
        return None
    condition, site = compiler.defined(call.args[0], "is assumed"), compiler.site("assumption")
    message = ir.attrs(call).message or f"`{ir.show(call.args[0])}` does not hold"

    def check(lanes: Lanes) -> None:
        if not np.all(condition(lanes)):
            raise site.error(TileError, message)

    return check


@handles(ops.ANNOTATE_LAYOUT, ops.REMARK, ops.DEPENDENT_LAUNCH, ops.FINALIZE_REDUCER)
def _no_effect(compiler: Compiler, call: ir.Call) -> None:
    return None
