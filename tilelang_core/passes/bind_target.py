"""Settles what the traced program left open about the device and the options."""

from __future__ import annotations

from typing import Any

from .. import ir
from ..ir import ops
from ..layout.algebra import Layout
from . import allocations
from .driver import Compilation, kernel_pass

_APPROXIMATED = {
    ops.MATH[name]
    for name in ("exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "sqrt", "rsqrt")
}
_NEEDS = {
    **dict.fromkeys((ops.MBARRIER_WAIT, ops.MBARRIER_ARRIVE, ops.MBARRIER_EXPECT), "mbarrier"),
    **dict.fromkeys((ops.SYNC_CLUSTER, ops.CLUSTER_RANK), "clusters"),
}


@kernel_pass
def bind_target(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Fills in the warp size, expands warp reductions, and applies fast math and layout annotations."""
    target, fast = compilation.target, compilation.configs.get("tl.enable_fast_math")
    pinned: dict[ir.Buffer, Layout] = {}

    def call(node: ir.Call) -> Any:
        op = ir.op_of(node)
        if op is ops.WARP_SIZE:
            return ir.const(target.warp_size, ir.dtype_of(node))
        if fast and op in _APPROXIMATED and ir.dtype_of(node) != "float64":
            return op(*node.args, dtype=ir.dtype_of(node), fast=True)
        return node

    def divide(node: ir.Div) -> Any:
        if ir.dtype_of(node) != "float32":
            return node
        return ops.MATH["divide"](node.a, node.b, dtype="float32", fast=True)

    def visit(stmt: ir.Stmt) -> ir.Body:
        op = ir.op_of(stmt)
        if op is ops.REMARK:
            compilation.remark(ir.attrs(stmt)["message"])
            return []
        if op is ops.ANNOTATE_LAYOUT:
            buffer = ir.args(stmt)[0]
            pinned[buffer] = Layout.parse(ir.attrs(stmt)["layout"])
            compilation.record(buffer, pinned[buffer], "T.annotate_layout asks for it")
            return []
        if op is ops.SET_MAX_REGISTERS and not compilation.has("setmaxnreg"):
            return []
        if op in (ops.CP_ASYNC_COMMIT, ops.CP_ASYNC_WAIT) and not compilation.has("cp_async"):
            return []
        if op in _NEEDS and not compilation.has(_NEEDS[op]):
            raise ir.error(
                f"{target} has no {_NEEDS[op]}, which this line needs",
                'compile for "sm_90a", or use T.Pipelined and T.copy',
            )
        if type(stmt) is not ir.While and ir.calls(ir.own_exprs(stmt), ops.WARP_REDUCE):
            return _shuffled(ir.map_blocks(stmt, lambda child: ir.rewrite(child, visit)), target.warp_size)
        return None

    body = ir.replace(ir.rewrite(kernel.body, visit), ir.Call, call)
    return allocations.with_layouts(ir.replace(body, ir.Div, divide) if fast else body, pinned)


def _shuffled(stmt: ir.Stmt, lanes: int) -> ir.Body:
    """The statement after the butterflies that its warp reductions become."""
    before = []

    def expand(node: ir.Call) -> Any:
        if ir.op_of(node) is not ops.WARP_REDUCE:
            return node
        value, dtype, combine = node.args[0], ir.dtype_of(node), ir.COMBINERS[ir.attrs(node)["combiner"]]
        for step in range(lanes.bit_length()):
            name = ir.var("lanes", dtype)
            before.append(ir.bind(name, value))
            value = ir.binary(combine, name, ops.SHUFFLE(name, lanes >> (step + 1), lanes, -1, dtype=dtype, mode="xor"))
        return name

    rewritten = ir.map_exprs(stmt, lambda node: ir.replace(node, ir.Call, expand))
    return [before, rewritten]
