"""The instructions by which threads move runs of elements: wide moves, and conversions of pairs."""

from __future__ import annotations

import numpy as np

from ... import ir
from ...errors import SimulationError
from ...ir import ops
from ..engine import arithmetic
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes
from ..engine.operands import LaneOperand


def sized(place: LaneOperand, allowed: tuple[int, ...]) -> LaneOperand:
    if place.length * place.bits not in [8 * size for size in allowed]:
        message = f"the {place.site.action} of {place.length} elements of {place.name} is not one of {allowed} bytes"
        raise place.site.error(SimulationError, message)
    return place.aligned()


@handles(ops.MOVE)
def _move(compiler: Compiler, call: ir.Call) -> Action:
    target, source = (
        sized(LaneOperand(compiler, *each), (1, 2, 4, 8, 16)) for each in zip(call.args, ("write", "read"), strict=True)
    )
    return lambda lanes: target.write(lanes, *source.read(lanes))


@handles(ops.CONVERT_PAIR)
def _convert_pair(compiler: Compiler, call: ir.Call) -> Action:
    target = LaneOperand(compiler, call.args[0], "write").aligned()
    halves = [compiler.expression(each) for each in call.args[1:]]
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
