"""The instructions by which threads move runs of elements: wide moves, cp.async, ldmatrix and stmatrix."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .. import ir
from ..errors import SimulationError
from ..ir import ops
from . import arithmetic
from .compiler import Compiler, handles
from .lanes import Action, Lanes
from .places import Place
from .warps import require_whole

_WARP = 32
_ROW_BYTES = 16


def _sized(place: Place, allowed: tuple[int, ...]) -> Place:
    if place.length * place.bits not in [8 * size for size in allowed]:
        message = f"the {place.site.action} of {place.length} elements of {place.name} is not one of {allowed} bytes"
        raise place.site.error(SimulationError, message)
    return place.aligned()


@handles(ops.MOVE)
def _move(compiler: Compiler, call: ir.Call) -> Action:
    target, source = (
        _sized(compiler.place(*each), (1, 2, 4, 8, 16)) for each in zip(call.args, ("write", "read"), strict=True)
    )
    return lambda lanes: target.write(lanes, *source.read(lanes))


@handles(ops.CONVERT_PAIR)
def _convert_pair(compiler: Compiler, call: ir.Call) -> Action:
    target, halves = (
        compiler.place(call.args[0], "write").aligned(),
        [compiler.expression(each) for each in call.args[1:]],
    )
    convert = arithmetic.caster("float32", target.dtype)

    def store(lanes: Lanes) -> None:
        values, taints = np.empty((lanes.count, 2), np.float32), None
        for position, half in enumerate(halves):
            values[:, position] = half(lanes)
            if lanes.taint is not None:
                taints = np.zeros(values.shape, np.int64) if taints is None else taints
                taints[:, position] = lanes.take_taint()
        target.write(lanes, convert(values), taints)

    return store


@handles(ops.CP_ASYNC)
def _cp_async(compiler: Compiler, call: ir.Call) -> Action:
    target = _sized(compiler.place(call.args[0], "cp.async write"), (4, 8, 16))
    source = _sized(compiler.place(call.args[1], "cp.async read"), (4, 8, 16))
    valid = compiler.defined(call.args[2], "decides whether a copy reads")

    def copy(lanes: Lanes) -> None:
        mask, copier = valid(lanes), lanes.block.copier
        if (count := np.count_nonzero(mask)) == mask.size:
            values, taints = source.read(lanes, copier(lanes))
        else:
            values, taints = np.zeros((lanes.count, source.length), source.safe.dtype), None
            if count:
                some = lanes.where(mask)
                values[mask], taint = source.read(some, copier(some))
                if taint is not None:
                    taints = np.zeros(values.shape, np.int64)
                    taints[mask] = taint
        target.write(lanes, values, taints, copier(lanes))

    return copy


@functools.cache
def _matrix_bytes(matrices: int, transpose: bool) -> Any:
    """For each byte of each lane's registers in turn, its place among the warp's rows of 16 bytes.

    Lanes 8j to 8j + 7 give the rows of matrix j. Register j of lane l holds the 16-bit elements 2 (l % 4) and the next
    of row l // 4 of that matrix, or of its transpose.
    """
    lane, matrix, half, byte = np.indices((_WARP, matrices, 2, 2))
    row, column = lane // 4, 2 * (lane % 4) + half
    if transpose:
        row, column = column, row
    return ((8 * matrix + row) * _ROW_BYTES + 2 * column + byte).reshape(-1)


def _rearrange(values: Any, taint: Any, order: Any, target: Place) -> tuple[Any, Any]:
    """Permute the bytes of each warp, into runs of the target's elements."""
    width = target.safe.dtype.itemsize
    moved = np.ascontiguousarray(values).view(np.uint8).reshape(-1, len(order)).take(order, axis=1)
    if taint is not None:
        taint = taint.repeat(values.dtype.itemsize).reshape(-1, len(order)).take(order, axis=1)
        taint = taint.reshape(-1, target.length, width).max(axis=2)
    return moved.view(target.safe.dtype).reshape(-1, target.length), taint


@handles(ops.LDMATRIX, ops.STMATRIX)
def _move_matrices(compiler: Compiler, call: ir.Call) -> Action:
    loads = ir.op_of(call) is ops.LDMATRIX
    own, row = call.args if loads else reversed(call.args)
    registers = _sized(compiler.place(own, "write" if loads else "read"), (4, 8, 16)).aligned(4)
    extents = [ir.const(8 * _ROW_BYTES // ir.dtypes.bits(ir.dtype_of(row)))]
    rows = Place(compiler, row.source, ir.starts(row), "ldmatrix" if loads else "stmatrix", extents).aligned()
    matrices = registers.bytes // 4
    order = _matrix_bytes(matrices, bool(ir.attrs(call).get("transpose")))
    inverse = np.argsort(order)

    def addressing(lanes: Lanes) -> Lanes:
        require_whole(lanes, _WARP, rows.site)
        return lanes if matrices == 4 else lanes.where(lanes.threads % _WARP < 8 * matrices)

    if loads:
        return lambda lanes: registers.write(lanes, *_rearrange(*rows.read(addressing(lanes)), order, registers))
    return lambda lanes: rows.write(addressing(lanes), *_rearrange(*registers.read(lanes), inverse, rows))
