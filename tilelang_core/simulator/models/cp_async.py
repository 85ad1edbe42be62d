"""`cp.async`: a thread's asynchronous copy to shared memory."""

from __future__ import annotations

import numpy as np

from ... import ir
from ...ir import ops
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes
from .copies import sized


@handles(ops.CP_ASYNC)
def _cp_async(compiler: Compiler, call: ir.Call) -> Action:
    target = sized(compiler.place(call.args[0], "cp.async write"), (4, 8, 16))
    source = sized(compiler.place(call.args[1], "cp.async read"), (4, 8, 16))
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
