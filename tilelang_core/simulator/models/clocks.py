"""Clocks and counters. A cycle is one step of the cluster's threads, so it orders events but predicts no time."""

from __future__ import annotations

import numpy as np

from ... import ir
from ...ir import ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Expression, Lanes
from ..engine.machine import Cluster
from ..engine.operands import LaneOperand, narrow
from .atomics import update

#: A clock starts just short of wrapping, as a device's may.
_FIRST_READING = 2**32 - 20


class _StepClock:
    """Reading it is a step too, so no two readings are equal."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._readings = cluster, 0

    def read(self) -> int:
        self._readings += 1
        return self._cluster.steps + self._readings


@handles(ops.READ_CLOCK)
def _read_clock(compiler: Compiler, call: ir.Call) -> Expression:
    def read(lanes: Lanes) -> np.uint32:
        earlier = compiler.run.steps if ir.attrs(call).unit == "nanoseconds" else 0
        return np.uint32((_FIRST_READING + earlier + lanes.block.cluster.state(_StepClock).read()) % 2**32)

    return read


@handles(ops.MULTIPROCESSOR)
def _multiprocessor(compiler: Compiler, call: ir.Call) -> Expression:
    return lambda lanes: np.int32(lanes.block.rank)


@handles(ops.AWAIT_VALUE)
def _await_value(compiler: Compiler, call: ir.Call) -> Action:
    return lambda lanes: None


@handles(ops.TALLY)
def _tally(compiler: Compiler, call: ir.Call) -> Action:
    counter = LaneOperand(compiler, call.args[0], "atomic", run=False)
    cycles = compiler.defined(call.args[1], "is counted")
    condition = compiler.defined(call.args[2], "decides a count")

    def tally(lanes: Lanes) -> None:
        holds = lanes.spread(condition(lanes))
        if np.count_nonzero(holds):
            some = narrow(lanes, holds, None)[0]
            array, index, _ = counter.locate(some)
            update(some, counter.site, array, some.spread(index), cycles(some), None, np.add, "relaxed")

    return tally
