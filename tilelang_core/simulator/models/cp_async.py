"""`cp.async`: a thread's asynchronous copy to shared memory, and the two ways in which it completes."""

from __future__ import annotations

import numpy as np

from ... import ir
from ...ir import ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes, widened
from ..engine.operands import LaneOperand
from ..engine.survey import KernelSurvey, surveys
from .copies import sized
from .mbarriers import BarrierOperand


@surveys(ops.CP_ASYNC, ops.CP_ASYNC_WAIT, ops.CP_ASYNC_ARRIVE)
def _survey(kernel: KernelSurvey, call: ir.Call) -> None:
    kernel.threads_copy = True


@handles(ops.CP_ASYNC)
def _cp_async(compiler: Compiler, call: ir.Call) -> Action:
    target = sized(LaneOperand(compiler, call.args[0], "cp.async write"), (4, 8, 16))
    source = sized(LaneOperand(compiler, call.args[1], "cp.async read"), (4, 8, 16))
    valid = compiler.defined(call.args[2], "decides whether a copy reads")

    def copy(lanes: Lanes) -> None:
        mask = valid(lanes)
        if (count := np.count_nonzero(mask)) == mask.size:
            values, taints = source.read(lanes, lanes.copier())
        else:
            values, taints = np.zeros((lanes.count, source.length), source.safe.dtype), None
            if count:
                some = lanes.where(mask)
                values[mask], taint = source.read(some, some.copier())
                taints = widened(taint, mask, values.shape)
        target.write(lanes, values, taints, lanes.copier())

    return copy


@handles(ops.CP_ASYNC_COMMIT)
def _commit(compiler: Compiler, call: ir.Call) -> Action:
    return lambda lanes: lanes.block.cluster.commit("cp_async", lanes.agents)


@handles(ops.CP_ASYNC_WAIT)
def _wait(compiler: Compiler, call: ir.Call) -> Action:
    pending = ir.attrs(call).pending

    def wait(lanes: Lanes) -> None:
        cluster, agents = lanes.block.cluster, lanes.agents
        finished = cluster.groups["cp_async"].finished(agents, pending)
        cluster.clocks.observe(agents, agents + cluster.clocks.threads, finished)

    return wait


@handles(ops.CP_ASYNC_ARRIVE)
def _cp_async_arrive(compiler: Compiler, call: ir.Call) -> Action:
    operand, with_stores = BarrierOperand(compiler, call.args[0], "arrival"), ir.attrs(call).with_stores

    def arrive(lanes: Lanes) -> None:
        for barrier, some in operand.each(lanes):
            barrier.check_ready(some, operand.site)
            if with_stores:
                barrier.await_copies(some.agents)
            barrier.arrive(some.agents, operand.site, copies=not with_stores)

    return arrive
